// Package lifeline lets a daemon learn that a client's process has ended. The client's socket cannot tell, because
// children that the client forked keep it open.
//
// A lifeline is a descriptor that the client passes with its hello. It is a pidfd where the kernel gives one. Linux
// before 5.3, gVisor and some seccomp filters do not, and there it is a pipe on which the client holds a record lock.
// Such a lock belongs to one process: fork does not pass it on, and it shows across PID namespaces.
//
// native/src/dial.c makes the same lifelines.
package lifeline

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"os"
	"sync"
	"time"

	"golang.org/x/sys/unix"
)

// lockInterval is how often a lock is tested. Waiting for it would take a thread that nothing can interrupt.
const lockInterval = 100 * time.Millisecond

// Send writes hello to the socket, and passes this process's lifeline with it.
func Send(socket *net.UnixConn, hello []byte) error {
	lifeline, err := unix.PidfdOpen(os.Getpid(), 0)
	if err == nil {
		defer unix.Close(lifeline)
	} else {
		lifeline, err = lockedPipe()
	}
	if err != nil {
		return fmt.Errorf("this process can have neither a pidfd nor a locked pipe: %w", err)
	}
	_, _, err = socket.WriteMsgUnix(hello, unix.UnixRights(lifeline), nil)
	return err
}

// lockedPipe returns the end for reading. Both ends stay open for good, since closing either drops the lock.
var lockedPipe = sync.OnceValues(func() (int, error) {
	var ends [2]int
	if err := unix.Pipe2(ends[:], unix.O_CLOEXEC); err != nil {
		return 0, err
	}
	return ends[0], unix.FcntlFlock(uintptr(ends[0]), unix.F_SETLK, &unix.Flock_t{Type: unix.F_RDLCK})
})

// Watch takes over a lifeline. The caller must call await once, which closes it. That blocks until the process or
// the context has ended, and reports whether the process has.
func Watch(lifeline *os.File) (await func(context.Context) bool, err error) {
	info, err := lifeline.Stat()
	if err == nil && info.Mode().Type() == fs.ModeNamedPipe {
		return watchLock(lifeline), nil
	}
	return watchPidfd(lifeline)
}

func watchLock(pipe *os.File) func(context.Context) bool {
	// A process does not see its own locks, so a client within the daemon's process cannot be watched. Nor need it be.
	visible := isLocked(pipe)
	return func(ctx context.Context) bool {
		defer pipe.Close()
		if !visible {
			<-ctx.Done()
			return false
		}

		ticker := time.NewTicker(lockInterval)
		defer ticker.Stop()
		for isLocked(pipe) {
			select {
			case <-ctx.Done():
				return false
			case <-ticker.C:
			}
		}
		return true
	}
}

func isLocked(pipe *os.File) bool {
	lock := unix.Flock_t{Type: unix.F_WRLCK}
	err := unix.FcntlFlock(pipe.Fd(), unix.F_GETLK, &lock)
	return err == nil && lock.Type != unix.F_UNLCK
}

func watchPidfd(passed *os.File) (func(context.Context) bool, error) {
	defer passed.Close()

	// Signal 0 sends nothing. It may be refused across users and pods, but only what is no pidfd gives EBADF.
	err := unix.PidfdSendSignal(int(passed.Fd()), 0, nil, 0)
	if errors.Is(err, unix.EBADF) {
		return nil, errors.New("the descriptor that came with hello is not a pidfd or a pipe")
	}

	// Go polls a file only if it is non-blocking when it is wrapped.
	fd, err := unix.FcntlInt(passed.Fd(), unix.F_DUPFD_CLOEXEC, 0)
	if err != nil {
		return nil, err
	}
	blockingErr := unix.SetNonblock(fd, true)
	pidfd := os.NewFile(uintptr(fd), "pidfd")
	raw, err := pidfd.SyscallConn()
	if err := errors.Join(blockingErr, err); err != nil {
		pidfd.Close()
		return nil, err
	}

	return func(ctx context.Context) bool {
		defer pidfd.Close()
		stop := context.AfterFunc(ctx, func() { pidfd.Close() })
		defer stop()
		return raw.Read(hasExited) == nil
	}, nil
}

func hasExited(pidfd uintptr) bool {
	ready, _ := unix.Poll([]unix.PollFd{{Fd: int32(pidfd), Events: unix.POLLIN}}, 0)
	return ready > 0
}
