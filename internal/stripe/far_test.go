package stripe

import (
	"testing"
	"time"
)

// farLanes returns idle lanes on one long path of 10 MB/s, which were last measured a while ago at the given rates.
func farLanes(now time.Time, rates ...float64) *Scheduler {
	s, path := &Scheduler{}, &Path{bytes: 10e6, spent: 1}
	for _, rate := range rates {
		l := s.AddLane(now, &wire{}, 100*time.Millisecond, path)
		l.rateBytes, l.rateSpent, l.measured = rate, 1, now.Add(-2*staleAfter)
	}
	return s
}

func TestALaneThatLooksSlowOnALongPathGetsNoSpareCopy(t *testing.T) {
	now := time.Unix(1e9, 0)
	s := farLanes(now, 8e6, 1e6)
	s.Put(now, Chunk{Data: testData})
	if copies := s.lanes[0].Queued() + s.lanes[1].Queued(); copies != 1 {
		t.Errorf("the lanes have %d copies", copies)
	}
}

func TestLanesOfOnePathCountOnceInItsBandwidthDelay(t *testing.T) {
	if got := farLanes(time.Unix(1e9, 0), 8e6, 8e6).BandwidthDelay(); got != 1e6 {
		t.Errorf("it is %d bytes", got)
	}
}
