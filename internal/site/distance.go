package site

import (
	"slices"
	"time"
)

const (
	// FarRoundTrip parts a campus or a cloud's region, whose zones are within 2 ms of each other, from the next city.
	FarRoundTrip = 5 * time.Millisecond

	// minSamples are needed to call a node far, and the last maxSamples are kept.
	minSamples = 4
	maxSamples = 8

	// longestQueue is about the most that full buffers add to a round trip on a LAN.
	longestQueue = 30 * time.Millisecond
)

// Near reports whether one round trip proves two nodes to be in one vicinity. A long one proves nothing by itself.
func Near(roundTrip time.Duration) bool { return roundTrip < FarRoundTrip }

// distance is the round trips that have been measured to one node.
//
// Load only ever adds to a round trip. So one short sample settles the matter, while long ones count only if they agree:
// the delay of a cable is the same each time, and that of a queue is not.
type distance struct {
	shortest time.Duration // of all time
	recent   []time.Duration
}

func (d *distance) add(roundTrip time.Duration) {
	if len(d.recent) == 0 || roundTrip < d.shortest {
		d.shortest = roundTrip
	}
	d.recent = append(d.recent, roundTrip)
	d.recent = d.recent[max(0, len(d.recent)-maxSamples):]
}

func (d *distance) isNear() bool { return len(d.recent) > 0 && Near(d.shortest) }

func (d *distance) isFar() bool {
	if len(d.recent) < minSamples {
		return false
	}
	median := slices.Sorted(slices.Values(d.recent))[len(d.recent)/2]
	scatter := median - d.shortest

	// A queue may have added to the shortest too, and the more the samples scatter, the more.
	allowance := 2 * scatter
	if d.mayBeQueue() {
		allowance *= 2
	}
	return !Near(d.shortest - allowance)
}

func (d *distance) mayBeQueue() bool { return len(d.recent) > 0 && d.shortest < longestQueue }
