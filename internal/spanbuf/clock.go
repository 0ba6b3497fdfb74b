package spanbuf

import "time"

// Clock is one moment on a process's monotonic clock and by the time of day.
type Clock struct {
	Monotonic time.Duration
	Wall      int64 // nanoseconds since 1970
}

// maxTransit is the longest that a client's reading is believed to have been on its way.
const maxTransit = time.Minute

// ReadClock reads a monotonic clock and the time of day together. The quickest of a few tries has had no pause in it.
func ReadClock(now func() time.Duration) Clock {
	const tries = 3
	var best Clock
	quickest := On
	for range tries {
		before := now()
		wall := time.Now().UnixNano()
		took := now() - before
		if took < quickest {
			best, quickest = Clock{before + took/2, wall}, took
		}
	}
	return best
}

// Offset returns what to add to a time on the client's clock to get the daemon's. The daemon read its own as the client's came.
//
// A host's monotonic clocks tick together, but each time namespace has its own zero. The time of day is the same in all,
// and so tells for how long the client's reading was on its way. A client that fakes it is off by that time on the way.
func Offset(client, daemon Clock) time.Duration {
	transit := time.Duration(daemon.Wall - client.Wall)
	if transit < 0 || transit > maxTransit {
		transit = 0
	}
	return daemon.Monotonic - transit - client.Monotonic
}
