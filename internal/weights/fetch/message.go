package fetch

import "p2pd/internal/wire"

// NoPiece stands where a piece's number would.
const NoPiece = -1

// request opens a flow.
type request struct{ version, base uint64 }

func (m request) Append(w wire.Writer) wire.Writer {
	return w.U64(m.version).U64(m.base)
}

func parseRequest(body []byte) (request, error) {
	r := wire.NewReader(body)
	m := request{version: r.U64(), base: r.U64()}
	return m, r.Err()
}

// wanted is a piece, and the piece of the base from which the fetcher can restore it, or NoPiece.
type wanted struct {
	piece, counterpart int
	wait               bool // the fetcher will wait until the source has it
}

// want says which pieces the flow's next chunks are. An empty one only shows that the fetcher is still there.
type want []wanted

func (m want) Append(w wire.Writer) wire.Writer {
	w = w.Int(len(m))
	for _, p := range m {
		w = w.Int(p.piece).Int(p.counterpart).Bool(p.wait)
	}
	return w
}

func parseWant(body []byte) (want, error) {
	r := wire.NewReader(body)
	var m want
	for range r.Count(9) {
		m = append(m, wanted{piece: r.Int(), counterpart: r.Int(), wait: r.Bool()})
	}
	return m, r.Err()
}

// status is all that a source says. One that says nothing new is a keepalive.
type status struct {
	measures
	lacks []int64 // chunks that will not come
}

// measures are of the path, which only the source can measure.
type measures struct {
	window         int64 // the bytes that should be asked for at once
	bandwidthDelay int64 // the bytes that it carries in a round trip, or 0 if that is not known
}

func (m status) Append(w wire.Writer) wire.Writer {
	return w.I64(m.window).I64(m.bandwidthDelay).Sizes(m.lacks)
}

func parseStatus(body []byte) (status, error) {
	r := wire.NewReader(body)
	m := status{measures{window: r.I64(), bandwidthDelay: r.I64()}, r.Sizes()}
	return m, r.Err()
}
