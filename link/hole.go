package link

import (
	"errors"
	"syscall"

	"p2pd/internal/shm"
)

// survive runs transfer, which touches memory under the lease. If the memory's owner has punched a hole in it, the
// error ends the link, which has stopped in the middle of a chunk. The owner is dropped, and that takes the chunk back.
func (l *lease) survive(memory []byte, transfer func() error) (err error) {
	hole := shm.Try(func() { err = transfer() })
	if hole != nil && l.entered {
		l.Leave(nil)
	}
	if errors.Is(err, syscall.EFAULT) {
		shm.ReportHole(memory)
		hole = shm.ErrHole
	}
	if hole != nil {
		return errHole
	}
	return err
}

var errHole = errors.New("a client has punched a hole in the memory of a chunk")
