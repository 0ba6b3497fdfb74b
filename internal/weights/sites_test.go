package weights

import (
	"testing"
	"time"

	"p2pd/internal/site"
)

// measuringNetwork has a trainer, and a named worker that proves far from it after a few looks.
type measuringNetwork struct {
	Network
	trainerSite string
	looks       int
}

func (n *measuringNetwork) Members() (live, lost []Member) {
	trainer := Member{Name: "trainer", Site: n.trainerSite, Vicinity: site.Vicinity{Label: 1}}
	worker := Member{Name: "worker", Site: "west"}
	n.looks++
	if n.looks > 2 {
		worker.Vicinity = site.Vicinity{Label: 2, Distance: 60 * time.Millisecond}
	}
	return []Member{trainer, worker}, nil
}

func TestANamedNodeWaitsForItsMeasurementOnlyIfAnotherHasNoName(t *testing.T) {
	for trainerSite, wantLooks := range map[string]int{"east": 1, "": 3} {
		network := &measuringNetwork{trainerSite: trainerSite}
		s := &Store{config: Config{Node: "worker"}, network: network}
		self, members := s.locate(t.Context())
		isNear := neighboursOf(self.Name, members)("trainer")
		if isNear || network.looks != wantLooks {
			t.Errorf("a trainer in site %q: near is %v after %d looks", trainerSite, isNear, network.looks)
		}
	}
}

func TestARoundWithASubstituteKeeperLearnsThatTheOriginIsBack(t *testing.T) {
	c := newTestCluster(t, "trainer", "worker")
	rec, _ := c.nodes["trainer"].store.holds(policy, c.publish("trainer"))
	worker := c.nodes["worker"].store

	c.cutLinks()
	isBack := make(chan bool)
	go func() { isBack <- worker.awaitOrigin(t.Context(), rec) }()
	c.awaitSilence(50 * time.Millisecond)
	c.heal(false)
	if !<-isBack {
		t.Error("an origin that was only out of reach is not back")
	}

	c.start("trainer")
	if worker.awaitOrigin(t.Context(), rec) {
		t.Error("an origin that has restarted counts as back")
	}
}
