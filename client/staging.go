package client

import (
	"os"

	"p2pd/internal/proto"
	"p2pd/internal/shm"
)

// The daemon is told of copies as they go, so that it works while the client copies more. That is soon at the start of
// a payload, when the links have nothing else, and seldom further on.
const minAnswer, maxAnswer = 1 << 20, 4 << 20

// stagingArea is the slots of one direction's messages. The daemon divides it.
type stagingArea struct {
	file   *os.File
	memory []byte
}

func (a stagingArea) close() {
	a.file.Close()
	shm.Unmap(a.memory)
}

// openStaging makes one direction's staging, if this is its first use. It needs d.writing.
func (d *Daemon) openStaging(use proto.Use) error {
	if d.staging[use].file != nil {
		return nil
	}
	file, memory, err := allocate(proto.StagingSize)
	if err != nil {
		return err
	}
	d.mu.Lock()
	d.staging[use] = stagingArea{file, memory}
	d.mu.Unlock()
	d.mapStaging(use)
	return nil
}

// mapStaging shares it with the present daemon. It needs d.writing.
func (d *Daemon) mapStaging(use proto.Use) {
	d.writeLocked(d.staging[use].file, proto.Map{Region: uint64(use), Size: proto.StagingSize, Use: use})
}

// copyStaged makes the copies that the daemon asks for.
func (d *Daemon) copyStaged(op *operation, f proto.Stage) {
	if op.own != nil {
		return
	}
	var err error
	if op.receive != nil && op.receive.long != nil {
		f, err = d.gather(op, f)
	}
	if err == nil {
		err = d.copyAll(op, f)
	}
	if err != nil {
		d.reject(op, err)
	}
}

func (d *Daemon) copyAll(op *operation, f proto.Stage) error {
	for i, request := range f.Copies {
		err := op.copy(request, d.slotFor(op, request))
		if err != nil {
			return err
		}
		d.noteCopied(op, f.Ticket+int64(i), request)
	}
	return nil
}

func (d *Daemon) slotFor(op *operation, request proto.Copy) []byte {
	if op.collective != nil {
		return op.collective.work.memory[request.Slot:][:request.Length]
	}
	use := proto.UseSendStaging
	if request.Drain {
		use = proto.UseRecvStaging
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.staging[use].memory[request.Slot:][:request.Length]
}

func (op *operation) copy(request proto.Copy, slot []byte) (err error) {
	c := op.collective
	switch {
	case c != nil && request.Drain:
		copy(c.out.Data[request.Offset:], slot)
	case c != nil:
		copy(slot, c.in.Data[request.Offset:])
	case request.Drain:
		_, err = op.payload.WriteAt(slot, request.Offset)
	default:
		_, err = op.payload.ReadAt(slot, request.Offset)
	}
	return err
}

// pendingAnswer is one operation's copies that are done, and of which the daemon has not been told.
// The reader sends it at the latest when it has no more frames to act on.
type pendingAnswer struct {
	proto.Copied
	bytes int64
}

func (d *Daemon) noteCopied(op *operation, ticket int64, request proto.Copy) {
	if d.answer.Op != op.id {
		d.sendAnswer()
	}
	d.answer.Copied = proto.Copied{Op: op.id, Ticket: ticket}
	d.answer.bytes += request.Length

	due := int64(minAnswer)
	if op.collective == nil { // each of a collective's slots holds a step up
		due = min(max(request.Offset/4, minAnswer), maxAnswer)
	}
	if d.answer.bytes >= due {
		d.sendAnswer()
	}
}

func (d *Daemon) sendAnswer() {
	if d.answer.bytes > 0 {
		d.write(d.answer.Copied)
	}
	d.answer = pendingAnswer{}
}

// dropAnswer is for a receive that is being delivered, which frees its slots too.
func (d *Daemon) dropAnswer(op *operation) {
	if d.answer.Op == op.id {
		d.answer = pendingAnswer{}
	}
}
