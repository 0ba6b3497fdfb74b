package transfer

import (
	"fmt"

	"p2pd/chunk"
	"p2pd/internal/proto"
	"p2pd/internal/wire"
)

type kind uint8

const (
	kindOffer    kind = iota + 1 // sender: here is a message
	kindWant                     // sender: the links could now carry this much at once
	kindWithdraw                 // sender: end it, unless it has been delivered
	kindCredit                   // receiver: the first so many chunks have memory
	kindOutcome                  // receiver: this is how it ended, for both of us
	kindSever                    // either, as the source: a message between us may have been lost
)

// name identifies a message by what its clients know, whichever daemons carry it.
type name struct {
	epoch    uint64
	src, dst int
	seq      uint64
}

// message is what engines exchange. Each kind uses the fields that append writes for it.
type message struct {
	kind kind
	name

	tag              int64
	plan             chunk.Plan
	window           int64
	inline, doubtful bool
	meta, data       []byte

	transfer uint64
	chunks   int64

	code   proto.Code
	reason string
}

func (m message) append(w wire.Writer) wire.Writer {
	w = w.U8(uint8(m.kind)).U64(m.epoch).Int(m.src).Int(m.dst).U64(m.seq)
	switch m.kind {
	case kindOffer:
		return w.I64(m.tag).I64(m.plan.Size).I64(m.plan.Count).I64(m.window).Bool(m.inline).Bytes(m.meta).Bytes(m.data).Bool(m.doubtful)
	case kindWant:
		return w.I64(m.window)
	case kindCredit:
		return w.U64(m.transfer).I64(m.chunks)
	}
	return w.U8(uint8(m.code)).Text(m.reason)
}

func parseMessage(encoded []byte) (message, error) {
	r := wire.NewReader(encoded)
	m := message{kind: kind(r.U8()), name: name{r.U64(), r.Int(), r.Int(), r.U64()}}
	switch m.kind {
	case kindOffer:
		m.tag, m.plan, m.window = r.I64(), chunk.Plan{Size: r.I64(), Count: r.I64()}, r.I64()
		m.inline, m.meta, m.data, m.doubtful = r.Bool(), r.Bytes(), r.Bytes(), r.Bool()
		if !m.plan.Valid() || len(m.meta) > proto.MaxMeta || len(m.data) > proto.MaxInline || m.inline && int64(len(m.data)) != m.plan.Size {
			return m, fmt.Errorf("offer of %d bytes in %d chunks is malformed", m.plan.Size, m.plan.Count)
		}
	case kindWant:
		m.window = r.I64()
	case kindCredit:
		m.transfer, m.chunks = r.U64(), r.I64()
	case kindWithdraw, kindOutcome, kindSever:
		m.code, m.reason = proto.Code(r.U8()), proto.Clip(r.Text())
	default:
		return m, fmt.Errorf("unknown transfer message %d", m.kind)
	}
	return m, r.Err()
}
