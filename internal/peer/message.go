package peer

import (
	"fmt"

	"p2pd/internal/proto"
	"p2pd/internal/wire"
)

type kind uint8

const (
	kindQuestion kind = iota + 1
	kindAnswer
	kindRefusal
)

// noAnswer is the id of a question whose asker does not wait.
const noAnswer = 0

// message is a question, or the reply to the question with the same id.
type message struct {
	kind kind
	id   uint64

	topic  string     // of a question
	offset int64      // of the page that a question asks for
	size   int64      // of the whole blob, in an answer
	code   proto.Code // of a refusal; OK if the handler's error had none

	// body is JSON, a page of a blob, or the reason for a refusal.
	body []byte
}

func (m message) encode() []byte {
	w := wire.Writer(nil).U8(uint8(m.kind)).U64(m.id)
	switch m.kind {
	case kindQuestion:
		w = w.Text(m.topic).I64(m.offset)
	case kindAnswer:
		w = w.I64(m.size)
	case kindRefusal:
		w = w.U8(uint8(m.code))
	}
	return w.Bytes(m.body)
}

// decode returns a message whose body is part of encoded.
func decode(encoded []byte) (message, error) {
	var m message
	r := wire.NewReader(encoded)
	m.kind = kind(r.U8())
	m.id = r.U64()

	switch m.kind {
	case kindQuestion:
		m.topic = r.Text()
		m.offset = r.I64()
	case kindAnswer:
		m.size = r.I64()
	case kindRefusal:
		m.code = proto.Code(r.U8())
	default:
		return message{}, fmt.Errorf("%d is neither a question nor a reply", m.kind)
	}

	m.body = r.Bytes()
	return m, r.Err()
}
