package client

import "p2pd/internal/proto"

// answerEvery is how much is copied before the daemon is told, so that it works while the client copies more.
const answerEvery = 1 << 20

// stage makes the copies that the daemon asks for.
func (d *Daemon) stage(op *operation, f proto.Stage) {
	if op.own != nil {
		return
	}
	var err error
	if op.long != nil {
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
	var unanswered int64
	for i, request := range f.Copies {
		err := op.copy(request, d.slotFor(op, request))
		if err != nil {
			return err
		}
		unanswered += request.Length
		if unanswered >= answerEvery || i == len(f.Copies)-1 {
			d.write(proto.Copied{Op: op.id, Ticket: f.Ticket + int64(i)})
			unanswered = 0
		}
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
	switch c := op.collective; {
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
