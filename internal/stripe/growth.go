package stripe

import "time"

const (
	// InitialLinks is where an automatic bundle starts, and MaxLinks is where every bundle ends.
	InitialLinks = 8
	MaxLinks     = 64

	// worthwhileGain is how much faster a doubled bundle must be for its new links to stay.
	worthwhileGain = 1.1

	// A measurement covers at least this much saturated time, and at least this many round trips.
	minMeasurement    = 150 * time.Millisecond
	measurementRounds = 8

	// A trial that gained nothing is repeated after a pause that doubles between these bounds.
	minTrialPause = 15 * time.Second
	maxTrialPause = 8 * time.Minute
)

// Growth finds how many links are worth having: it doubles the count while that brings more speed.
// The zero value starts at InitialLinks.
type Growth struct {
	doublings int
	baseline  float64 // the rate before the current trial, or 0 outside one
	nextTrial time.Time
	pause     time.Duration

	last      Observation
	warmedUp  bool
	bytes     int64
	saturated time.Duration
}

// Observation is a bundle's state at one moment.
type Observation struct {
	At        time.Time
	Delivered int64
	RTT       time.Duration
	// Saturated says that all the wanted links are up and chunks are still waiting for them.
	Saturated bool
}

// Links returns the number of links wanted now.
func (g *Growth) Links() int { return InitialLinks << g.doublings }

// Observe takes the bundle's state, every few milliseconds while it is busy.
func (g *Growth) Observe(o Observation) {
	if o.Saturated && g.last.Saturated {
		g.bytes += o.Delivered - g.last.Delivered
		g.saturated += o.At.Sub(g.last.At)
	}
	g.last = o
	span := max(minMeasurement, measurementRounds*o.RTT)
	switch {
	case !g.warmedUp && g.saturated >= span/2: // new links are still in slow start
		g.warmedUp = true
	case g.warmedUp && g.saturated >= span:
		g.decide(o.At, float64(g.bytes)/g.saturated.Seconds())
	default:
		return
	}
	g.bytes, g.saturated = 0, 0
}

func (g *Growth) decide(now time.Time, rate float64) {
	switch {
	case g.baseline > 0 && rate < g.baseline*worthwhileGain:
		g.pause = min(max(2*g.pause, minTrialPause), maxTrialPause)
		g.doublings, g.baseline, g.nextTrial = g.doublings-1, 0, now.Add(g.pause)
	case g.Links() < MaxLinks && rate > 0 && !now.Before(g.nextTrial):
		g.doublings, g.baseline, g.warmedUp = g.doublings+1, rate, false
	default:
		g.baseline = 0
	}
}
