package observe

import (
	"context"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"p2pd/internal/proto"
)

// counting returns a survey of so many nodes, which takes the given time.
func counting(surveys *int, nodes int, takes time.Duration) func(context.Context) *clusterView {
	return func(context.Context) *clusterView {
		*surveys++
		time.Sleep(takes)
		return &clusterView{status: proto.ClusterStatus{Answered: nodes}}
	}
}

func TestPollingCannotFloodALargeClusterAndGetsFreshAnswersFromASmallOne(t *testing.T) {
	for nodes, want := range map[int]int{4: 600, 1000: 7} {
		synctest.Test(t, func(t *testing.T) {
			throttle, surveys := newThrottle(time.Now), 0
			for range 600 {
				before := surveys
				_, age, _ := throttle.view(t.Context(), counting(&surveys, nodes, 0))
				if isReused := surveys == before; isReused != (age > 0) {
					t.Fatalf("reused: %v, but its age is %v", isReused, age)
				}
				time.Sleep(100 * time.Millisecond)
			}
			if surveys != want {
				t.Errorf("%d nodes were asked %d times in a minute", nodes, surveys)
			}
		})
	}
}

func TestStatusesThatOverlapShareOneSurveyUnlessItWasCutShort(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		throttle, surveys := newThrottle(time.Now), 0
		survey := counting(&surveys, 3, statusTimeout)
		impatient, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()

		var clients sync.WaitGroup
		clients.Go(func() { _, _, _ = throttle.view(impatient, survey) })
		synctest.Wait()
		for range 50 {
			clients.Go(func() { _, _, _ = throttle.view(t.Context(), survey) })
		}
		clients.Wait()
		if surveys != 2 {
			t.Errorf("%d surveys", surveys)
		}
	})
}
