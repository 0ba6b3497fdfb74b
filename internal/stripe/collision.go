package stripe

import (
	"slices"
	"time"
)

const (
	// Two flows in one queue get half each. A lane lags below lagShare of its path's median,
	// if most of the path's lanes are within evenSpread of that. Where they are not, TCP is sharing one queue unevenly.
	lagShare   = 0.65
	evenSpread = 0.2
	minToJudge = 4 // lanes

	// lagChecks is how many checks in a row, each with a new measurement, a lane must fail.
	lagChecks = 4
)

// Collisions finds a lane that the network has hashed into the same queue as another flow. Every transfer
// would wait for it. A new link has another port, and so another hash. The zero value is ready for use.
type Collisions struct {
	checked, next time.Time
	pause         time.Duration
	rates         []float64
}

// Find returns a lane that should be replaced, or nil. It is called every few milliseconds while chunks move.
func (c *Collisions) Find(now time.Time, s *Scheduler) *Lane {
	since := c.checked
	c.checked = now
	if now.Before(c.next) {
		return nil
	}

	for _, l := range s.lanes {
		// Between sites a lane's rate follows its losses, and a new one starts slowly.
		if !l.usable() || l.rtt >= FarRTT || l.measured.Before(since) {
			continue
		}
		if !c.lags(s, l) {
			l.lagged = 0
			continue
		}
		l.lagged++
		if l.lagged >= lagChecks {
			c.pause = min(max(4*c.pause, minReplacePause), maxReplacePause)
			c.next = now.Add(c.pause)
			return l
		}
	}
	return nil
}

func (c *Collisions) lags(s *Scheduler, l *Lane) bool {
	c.rates = c.rates[:0]
	for _, other := range s.lanes {
		if other.path == l.path && other.usable() && other.Rate() > 0 {
			c.rates = append(c.rates, other.Rate())
		}
	}
	if len(c.rates) < minToJudge {
		return false
	}

	slices.Sort(c.rates)
	median, even := c.rates[len(c.rates)/2], 0
	for _, rate := range c.rates {
		if rate > median*(1-evenSpread) && rate < median*(1+evenSpread) {
			even++
		}
	}
	return 2*even > len(c.rates) && l.Rate() < lagShare*median
}
