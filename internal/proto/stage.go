package proto

import (
	"encoding/binary"

	"p2pd/internal/wire"
)

// Copy is Length bytes for the client to move from Offset in an operation's input to Slot, or if Drain is set, from there
// to Offset in its output. The slot is in a collective's work area, or in the staging of a message's direction.
type Copy struct {
	Offset, Length, Slot int64
	Drain                bool
}

// Stage asks for copies. The first has Ticket, and the others count up from it.
// The same bytes may be asked for again, under another ticket.
type Stage struct {
	Op     uint64
	Ticket int64
	Copies []Copy
}

// Copied says that all of an operation's copies through Ticket are done.
type Copied struct {
	Op     uint64
	Ticket int64
}

const (
	copySize = 25
	// maxCopies keeps a frame of Stage within a client's first buffer.
	maxCopies = 1024
	// stageCountAt is where the count stands in a frame of Stage, behind its length, kind, operation and ticket.
	stageCountAt = lengthSize + 1 + 8 + 8
)

func (c Copy) write(w wire.Writer) wire.Writer {
	return w.I64(c.Offset).I64(c.Length).I64(c.Slot).Bool(c.Drain)
}

func (f Stage) Append(to []byte) []byte {
	w := begin(to, KindStage).U64(f.Op).I64(f.Ticket).Int(len(f.Copies))
	for _, c := range f.Copies {
		w = c.write(w)
	}
	return finish(to, w)
}

// Parse reuses the memory of f.Copies.
func (f *Stage) Parse(r *wire.Reader) {
	*f = Stage{r.U64(), r.I64(), f.Copies[:0]}
	for range r.Count(copySize) {
		f.Copies = append(f.Copies, Copy{r.I64(), r.I64(), r.I64(), r.Bool()})
	}
}

func (f Copied) Append(to []byte) []byte {
	return finish(to, begin(to, KindCopied).U64(f.Op).I64(f.Ticket))
}

func (f *Copied) Parse(r *wire.Reader) { *f = Copied{r.U64(), r.I64()} }

// StageMerger appends copies to a buffer of frames, in as few frames as keep their order.
// It must be set to zero whenever that buffer is replaced.
type StageMerger struct {
	// These describe the last frame that it wrote.
	start, end int
	op         uint64
	next       int64 // the ticket that would follow
	count      int
}

// Append adds a copy to the buffer's last frame if it continues that, and otherwise starts a frame.
// A copy never passes another frame, since that may be about the same slot.
func (m *StageMerger) Append(to []byte, op uint64, ticket int64, c Copy) []byte {
	continues := m.count > 0 && m.end == len(to) && m.op == op && m.next == ticket
	if !continues || m.count == maxCopies {
		*m = StageMerger{start: len(to), op: op}
		to = Stage{Op: op, Ticket: ticket}.Append(to)
	}

	to = finish(to[:m.start], c.write(to))
	m.count++
	binary.LittleEndian.PutUint32(to[m.start+stageCountAt:], uint32(m.count))
	m.end, m.next = len(to), ticket+1
	return to
}
