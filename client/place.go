package client

// A payload's bytes take the first of these ways that is open to them:
//
//	inline         up to 32 KiB ride in the frame
//	shared memory  the daemon reads or writes a tensor from Alloc where it is
//	bounce buffer  the client copies a middle-sized payload in or out, whole and unasked
//	staging        the daemon asks for copies, a chunk at a time, while other chunks cross

import "p2pd/internal/proto"

var staged = proto.Place{Where: proto.Staged}

// reserveInline reports whether a payload may ride in its frame.
func (d *Daemon) reserveInline(op *operation, size, budget int64) bool {
	d.mu.Lock()
	defer d.mu.Unlock()
	if size > proto.MaxInline || d.inline+size > budget {
		return false
	}
	op.inline = size
	d.inline += size
	return true
}

// placeMessage says where the daemon finds a message's bytes. use is the staging of its direction. It needs d.writing.
func (d *Daemon) placeMessage(op *operation, use proto.Use) (proto.Place, error) {
	place := staged
	tensors, inMemory := op.payload.(*spans)
	switch {
	case inMemory && use == proto.UseSendStaging:
		place = d.placeInput(op, tensors, maxBouncedMessage)
	case inMemory:
		place = d.placeOutput(op, tensors, maxBouncedMessage)
	}
	if place != staged {
		return place, nil
	}
	return staged, d.openStaging(use)
}

// placeInput places what the daemon reads. It needs d.writing.
func (d *Daemon) placeInput(op *operation, tensors *spans, maxBounced int64) proto.Place {
	place := d.placeIn(&op.in, tensors, maxBounced)
	op.in.fill()
	return place
}

// placeOutput places what the daemon writes. It needs d.writing.
func (d *Daemon) placeOutput(op *operation, tensors *spans, maxBounced int64) proto.Place {
	return d.placeIn(&op.out, tensors, maxBounced)
}

// placeIn sets copied if it chooses the bounce buffer.
func (d *Daemon) placeIn(copied *bounced, tensors *spans, maxBounced int64) proto.Place {
	if len(tensors.parts) == 1 {
		place, found := d.placeShared(tensors.parts[0])
		if found {
			return place
		}
	}
	if tensors.size == 0 || tensors.size > maxBounced {
		return staged
	}
	return d.placeBounced(copied, tensors)
}

// unplace frees what an operation holds of the inline budget and of the bounce buffer. It may be repeated.
func (d *Daemon) unplace(op *operation) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.inline -= op.inline
	d.bounce.give(op.in)
	d.bounce.give(op.out)
	op.inline, op.in, op.out = 0, bounced{}, bounced{}
}
