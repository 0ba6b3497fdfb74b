package weights

import (
	"reflect"
	"testing"
	"time"

	"p2pd/internal/proto"
	"p2pd/internal/trace"
	"p2pd/internal/weights/fetch"
)

func newTracker() *trace.Tracker {
	zero := time.Now().Add(-time.Second)
	return trace.New(func() time.Duration { return time.Since(zero) }, func(*trace.Record) {})
}

func TestAMeterGivesTheRecentRateAndHowLongNothingHasArrived(t *testing.T) {
	m := &meter{tracker: newTracker(), total: 9000, samples: []sample{{}}}
	var now time.Duration
	pass := func(period time.Duration, bytesEach int64) (status proto.FetchStatus) {
		for range period / meterInterval {
			now += meterInterval
			received := m.samples[len(m.samples)-1].received() + bytesEach
			m.add(sample{fetch.Progress{Received: map[string]int64{"a": received}, Reused: 7, Awaited: map[string]bool{"b": true}}, now})
		}
		m.describe(&status, now)
		return status
	}

	pass(5*time.Second, 100)
	want := proto.FetchStatus{
		Bytes: 5207, TotalBytes: 9000, ReusedBytes: 7, BytesPerSecond: 100,
		Sources: []proto.FetchSource{{Node: "a", Bytes: 5200}, {Node: "b", Awaited: true}},
	}
	if got := pass(2*time.Second, 10); !reflect.DeepEqual(got, want) {
		t.Errorf("after it slowed down: %+v", got)
	}
	want.BytesPerSecond, want.IdleSeconds = 0, 3
	if got := pass(3*time.Second, 0); !reflect.DeepEqual(got, want) {
		t.Errorf("after it stalled: %+v", got)
	}
}
