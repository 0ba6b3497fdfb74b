package collective

import (
	"errors"
	"fmt"

	"p2pd/internal/proto"
	"p2pd/internal/wire"
)

type kind uint8

const (
	kindReady    kind = iota + 1 // all of this node's ranks have made this call
	kindFail                     // this collective has failed; every node says so once
	kindBreak                    // one has failed after it was agreed, which ends them all
	kindCredit                   // the first so many chunks from you have memory
	kindRollCall                 // how many collectives each of this node's ranks has called
)

type failure struct {
	code   proto.Code
	reason string
}

// message is what engines exchange. Each kind uses the fields that append writes for it.
type message struct {
	kind       kind
	epoch, seq uint64

	call    proto.Call
	balance uint64  // see balance.go
	counts  []int64 // ready: an all-to-all's sizes from each rank there to each here; roll call: by rank there
	carried bool
	payload []byte
	latest  int // the rank there that called last

	failure

	transfer uint64
	chunks   int64
}

func (m message) append(w wire.Writer) wire.Writer {
	w = w.U8(uint8(m.kind)).U64(m.epoch).U64(m.seq)
	switch m.kind {
	case kindReady:
		return m.call.Write(w).U64(m.balance).Sizes(m.counts).Bool(m.carried).Bytes(m.payload).Int(m.latest)
	case kindCredit:
		return w.U64(m.transfer).I64(m.chunks)
	case kindRollCall:
		return w.Sizes(m.counts)
	}
	return w.U8(uint8(m.code)).Text(m.reason)
}

func parseMessage(encoded []byte) (message, error) {
	r := wire.NewReader(encoded)
	m := message{kind: kind(r.U8()), epoch: r.U64(), seq: r.U64()}
	switch m.kind {
	case kindReady:
		m.call, m.balance, m.counts, m.carried, m.payload = proto.ReadCall(&r), r.U64(), r.Sizes(), r.Bool(), r.Bytes()
		m.latest = r.Int()
	case kindCredit:
		m.transfer, m.chunks = r.U64(), r.I64()
	case kindRollCall:
		m.counts = r.Sizes()
	case kindFail, kindBreak:
		if m.code, m.reason = proto.Code(r.U8()), proto.Clip(r.Text()); m.code == proto.OK {
			return m, errors.New("a failure has no code")
		}
	default:
		return m, fmt.Errorf("unknown collective message %d", m.kind)
	}
	return m, r.Err()
}
