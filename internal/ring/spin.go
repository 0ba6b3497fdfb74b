package ring

import (
	"time"

	"golang.org/x/sys/unix"
)

// spinTime is how long a reader yields its processor before it sleeps. A client that shares the processor then answers
// with no bell, and often with two frames at once. The reader's thread watches no socket meanwhile, so longer is slower.
const spinTime = 20 * time.Microsecond

func yield() {
	_, _, _ = unix.RawSyscall(unix.SYS_SCHED_YIELD, 0, 0, 0) // it cannot fail
}
