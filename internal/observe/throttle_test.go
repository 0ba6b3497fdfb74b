package observe

import (
	"context"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"p2pd/internal/proto"
)

// counting returns a throttle for so many nodes, whose surveys take the given time.
func counting(t *testing.T, nodes int, takes time.Duration) (*throttle, *atomic.Int64) {
	var surveys atomic.Int64
	throttle := newThrottle(func(context.Context) *clusterView {
		surveys.Add(1)
		time.Sleep(takes)
		return &clusterView{status: proto.ClusterStatus{Answered: nodes}}
	})
	t.Cleanup(throttle.close)
	return throttle, &surveys
}

func TestPollingCannotFloodALargeClusterAndGetsFreshAnswersFromASmallOne(t *testing.T) {
	for nodes, want := range map[int]int64{4: 600, 1000: 7} {
		synctest.Test(t, func(t *testing.T) {
			throttle, surveys := counting(t, nodes, 0)
			for range 600 {
				before := surveys.Load()
				_, age, _ := throttle.view(t.Context())
				if isReused := surveys.Load() == before; isReused != (age > 0) {
					t.Fatalf("reused: %v, but its age is %v", isReused, age)
				}
				time.Sleep(100 * time.Millisecond)
			}
			if surveys.Load() != want {
				t.Errorf("%d nodes were asked %d times in a minute", nodes, surveys.Load())
			}
		})
	}
}

func TestStatusesThatOverlapShareOneSurveyEvenIfTheFirstGivesUp(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		throttle, surveys := counting(t, 3, statusTimeout)
		impatient, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		_, _, err := throttle.view(impatient)
		if err == nil {
			t.Fatal("it had a view before any survey had ended")
		}

		var clients sync.WaitGroup
		for range 50 {
			clients.Go(func() {
				view, _, err := throttle.view(t.Context())
				if err != nil || view.status.Answered != 3 {
					t.Errorf("%+v, %v", view, err)
				}
			})
		}
		clients.Wait()
		if surveys.Load() != 1 {
			t.Errorf("%d surveys", surveys.Load())
		}
	})
}

func TestASilentNodeDoesNotSlowAProgramThatPolls(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		throttle, _ := counting(t, 3, statusTimeout)
		_, _, _ = throttle.view(t.Context())
		for range 100 {
			asked := time.Now()
			_, age, _ := throttle.view(t.Context())
			if waited := time.Since(asked); waited > slowSurvey || age > recentView {
				t.Fatalf("it waited %v for a view that is %v old", waited, age)
			}
			time.Sleep(300 * time.Millisecond)
		}

		time.Sleep(time.Minute)
		_, age, _ := throttle.view(t.Context())
		if age != 0 {
			t.Errorf("after a pause, it got a view that is %v old", age)
		}
	})
}
