package stripe

import "time"

const (
	// A probe is slow if it takes this much longer than the idle round trip, and slowProbes in a row condemn the link.
	queueAllowance = 3 * time.Millisecond
	slowProbes     = 5

	// probePause follows a probe that was quick.
	probePause = 500 * time.Millisecond

	// The pause after a replacement grows fourfold between these bounds, since none helps where all flows share one queue.
	minReplacePause = 250 * time.Millisecond
	maxReplacePause = 10 * time.Minute
)

// Overtaking checks that messages overtake bulk data. Networks hash flows into queues, so a control link can come to share
// one with a data link, and then waits behind its whole window. A new link has another port, and so another hash.
// The zero value is ready for use.
type Overtaking struct {
	probe uint64 // the segment that is being timed, or 0
	sent  time.Time
	slow  int
	next  time.Time
	pause time.Duration
}

// Due reports whether to send a probe, which is a heartbeat. The caller asks only while it sends bulk data.
func (o *Overtaking) Due(now time.Time) bool { return o.probe == 0 && !now.Before(o.next) }

// Probing takes the number of the probe's segment.
func (o *Overtaking) Probing(now time.Time, seq uint64) { o.probe, o.sent = seq, now }

// Acknowledged takes each acknowledgement that arrives, and the link's idle round trip.
func (o *Overtaking) Acknowledged(now time.Time, ack uint64, rtt time.Duration) {
	if o.probe == 0 || ack < o.probe {
		return
	}
	o.probe = 0
	if now.Sub(o.sent) <= rtt+queueAllowance {
		o.slow, o.next = 0, now.Add(probePause)
		return
	}
	o.slow++
}

// Replace reports, once, that the control link should be dialled anew.
func (o *Overtaking) Replace(now time.Time) bool {
	if o.slow < slowProbes {
		return false
	}
	o.pause = min(max(4*o.pause, minReplacePause), maxReplacePause)
	o.slow, o.next = 0, now.Add(o.pause)
	return true
}
