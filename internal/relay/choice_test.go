package relay

import (
	"cmp"
	"fmt"
	"slices"
	"testing"
	"time"
)

// search steps a Choice among members m0, m1, and so on. Those with a speed reach the peer.
type search struct {
	Choice
	now     time.Time
	members int
	speeds  map[string]float64
	asks    []string
	failure Outcome // of the others, if it is not NotReached
}

func (s *search) rank() (names []string) {
	for i := range s.members {
		names = append(names, fmt.Sprint("m", i))
	}
	return names
}

// run has the given need whenever no relay is in use.
func (s *search) run(need Need, duration time.Duration) {
	if s.now.IsZero() {
		s.now = epoch
	}
	for end := s.now.Add(duration); s.now.Before(end); s.now = s.now.Add(50 * time.Millisecond) {
		current := need
		for _, name := range s.InUse() {
			current = Faster
			s.Measured(s.now, name, s.speeds[name])
		}
		for _, name := range s.Ask(s.now, current, s.rank) {
			outcome := cmp.Or(s.failure, NotReached)
			if s.speeds[name] > 0 {
				outcome = Reached
			}
			s.asks = append(s.asks, name)
			s.Answer(name, outcome, time.Millisecond)
		}
	}
}

func TestAPeerThatIsGoneCostsFewAsks(t *testing.T) {
	for need, most := range map[Need]int{Unlikely: 6, Lost: 8, NeverReached: 18} {
		s := search{members: 1000}
		s.run(need, 30*time.Second)
		if len(s.asks) == 0 || len(s.asks) > most {
			t.Errorf("need %d: %d asks in 30 s", need, len(s.asks))
		}
	}
}

func TestTheSearchMovesOnAndAlsoReturnsToTheLikeliest(t *testing.T) {
	for _, only := range []string{"m0", "m6"} {
		s := search{members: 1000}
		s.run(NeverReached, 100*time.Millisecond)
		s.speeds = map[string]float64{only: 1}
		s.run(NeverReached, 2*time.Second)
		if !slices.Equal(s.InUse(), []string{only}) {
			t.Errorf("%s was not found by asking %v", only, s.asks)
		}
	}
}

func TestASearchIsHopelessOnlyOnceAllAreRuledOut(t *testing.T) {
	s := search{members: 2}
	names := s.Ask(epoch, NeverReached, s.rank)
	for _, name := range names {
		s.Answer(name, Unavailable, 0)
		if s.Hopeless(epoch) {
			t.Fatalf("it is hopeless while %s may come back", name)
		}
		s.RuleOut(name)
	}
	if len(names) != 2 || !s.Hopeless(epoch) {
		t.Fatalf("it is not hopeless after asking %v", names)
	}
}

func TestARenewedSearchDoesNotWaitOutItsPause(t *testing.T) {
	s := search{members: 1}
	s.run(NeverReached, 40*time.Second)
	s.speeds = map[string]float64{"m0": 1}
	s.Renew()
	s.run(NeverReached, minRoundPause)
	if len(s.InUse()) != 1 {
		t.Fatal("the relay was not found")
	}
}

func TestTheOnlyRelayIsFoundAgainSoonAfterALongAbsence(t *testing.T) {
	s := search{members: 1, speeds: map[string]float64{"m0": 1}, failure: Unavailable}
	s.run(NeverReached, time.Second)
	s.speeds["m0"] = 0
	s.Failed("m0")
	s.run(Lost, 20*time.Second)

	s.speeds["m0"] = 1
	s.run(Lost, maxProvenPause)
	if len(s.InUse()) != 1 {
		t.Fatal("the relay was not found")
	}
}

func TestTrialsFindTheFastestRelays(t *testing.T) {
	s := search{members: 7, speeds: map[string]float64{"m0": 1, "m1": 50, "m2": 2, "m3": 40, "m4": 1, "m5": 30, "m6": 3}}
	s.run(NeverReached, time.Minute)
	if !slices.Equal(s.InUse(), []string{"m1", "m3", "m5"}) {
		t.Fatalf("%v are in use, after asking %v", s.InUse(), s.asks)
	}

	s.asks = nil
	s.run(NeverReached, 10*time.Minute)
	if len(s.asks) > 8 {
		t.Fatalf("it goes on with %d trials in ten minutes", len(s.asks))
	}
}

func TestAGainThatIsSmallBesideTheWholeReplacesNoRelay(t *testing.T) {
	s := search{members: 4, speeds: map[string]float64{"m0": 300, "m1": 200, "m2": 20, "m3": 30}}
	s.run(NeverReached, time.Minute)
	if !slices.Equal(s.InUse(), []string{"m0", "m1", "m2"}) {
		t.Fatalf("%v are in use", s.InUse())
	}
}

func TestARelayedPeerThatRestartsIsFoundAgainAtOnce(t *testing.T) {
	s := search{members: 1000, speeds: map[string]float64{"m2": 1}}
	s.run(NeverReached, time.Second)
	s.speeds["m2"] = 0
	s.Failed("m2")
	s.run(Lost, 3*time.Second)

	s.speeds["m2"] = 1
	s.run(Lost, provenPause)
	if !slices.Equal(s.InUse(), []string{"m2"}) {
		t.Fatalf("%v are in use", s.InUse())
	}
}
