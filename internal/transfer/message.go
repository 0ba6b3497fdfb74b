package transfer

import (
	"fmt"

	"p2pd/chunk"
	"p2pd/internal/proto"
	"p2pd/internal/wire"
)

type kind uint8

const (
	kindOffer kind = iota + 1 // here is a message; it opens that message's flow
	kindSever                 // a message between the two ranks may have been lost
)

// message is what engines exchange. Each kind uses the fields that Append writes for it.
type message struct {
	kind     kind
	epoch    uint64
	src, dst int

	// seq is the sending client's number for the message, which outlives its daemon.
	seq              uint64
	tag              int64
	plan             chunk.Plan
	inline, doubtful bool
	meta, data       []byte

	reason string
}

func (m message) Append(w wire.Writer) wire.Writer {
	w = w.U8(uint8(m.kind)).U64(m.epoch).Int(m.src).Int(m.dst)
	if m.kind == kindSever {
		return w.Text(m.reason)
	}
	w = w.U64(m.seq).I64(m.tag).I64(m.plan.Size).I64(m.plan.Count)
	return w.Bool(m.inline).Bool(m.doubtful).Bytes(m.meta).Bytes(m.data)
}

func parseMessage(encoded []byte) (message, error) {
	r := wire.NewReader(encoded)
	m := message{kind: kind(r.U8()), epoch: r.U64(), src: r.Int(), dst: r.Int()}
	switch m.kind {
	case kindOffer:
		m.seq, m.tag, m.plan = r.U64(), r.I64(), chunk.Plan{Size: r.I64(), Count: r.I64()}
		m.inline, m.doubtful, m.meta, m.data = r.Bool(), r.Bool(), r.Bytes(), r.Bytes()
		if !m.wellFormed() {
			return m, fmt.Errorf("offer of %d bytes in %d chunks is malformed", m.plan.Size, m.plan.Count)
		}
	case kindSever:
		m.reason = proto.Clip(r.Text())
	default:
		return m, fmt.Errorf("unknown transfer message %d", m.kind)
	}
	return m, r.Err()
}

func (m message) wellFormed() bool {
	if !m.plan.Valid() || len(m.meta) > proto.MaxShortDescription || len(m.data) > proto.MaxInline {
		return false
	}
	if m.inline {
		return int64(len(m.data)) == m.plan.Size
	}
	return m.plan.Size > 0
}
