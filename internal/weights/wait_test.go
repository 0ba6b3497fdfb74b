package weights

import (
	"context"
	"encoding/json"
	"errors"
	"maps"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"p2pd/internal/flow"
	"p2pd/internal/peer"
	"p2pd/internal/proto"
)

// testCluster is stores with real exchanges, whose gossip and links a test controls. No piece crosses it.
type testCluster struct {
	t *testing.T

	mu       sync.Mutex
	nodes    map[string]*testNode
	cut      map[[2]string][]func() // the deliveries that wait from one node to another
	messages int
	starts   uint64
}

type testNode struct {
	cluster     *testCluster
	name        string
	incarnation uint64
	members     map[string]uint64 // what its gossip says
	exchange    *peer.Exchange
	store       *Store
}

var policy = Key{Scope: "s", Name: "policy"}

func newTestCluster(t *testing.T, names ...string) *testCluster {
	c := &testCluster{t: t, nodes: map[string]*testNode{}, cut: map[[2]string][]func(){}}
	for _, name := range names {
		c.start(name)
	}
	for _, name := range names {
		c.gossip(name, names...)
	}
	return c
}

// start runs a node, in place of any earlier one of that name.
func (c *testCluster) start(name string) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.starts++
	n := &testNode{cluster: c, name: name, incarnation: c.starts}
	n.exchange = peer.NewExchange(n)
	n.store = New(Config{Node: name, Limit: 8 << 20, Keep: 2, Age: time.Hour, Grace: time.Hour, Tracker: newTracker()}, n, n.exchange, flow.New(nil, flow.DefaultLimits, 0))
	c.nodes[name] = n
	c.t.Cleanup(n.store.Close)
	c.t.Cleanup(n.exchange.Close)
}

// gossip tells one node who the live members are.
func (c *testCluster) gossip(to string, live ...string) {
	c.mu.Lock()
	n := c.nodes[to]
	n.members = map[string]uint64{}
	for _, name := range live {
		n.members[name] = c.nodes[name].incarnation
	}
	c.mu.Unlock()
	n.store.MembersChanged()
}

// cutLinks parts the trainer from the worker.
func (c *testCluster) cutLinks() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.cut[[2]string{"trainer", "worker"}] = nil
	c.cut[[2]string{"worker", "trainer"}] = nil
}

// heal delivers what has waited, or if the links have failed meanwhile, drops it.
func (c *testCluster) heal(failed bool) {
	const a, b = "trainer", "worker"
	c.mu.Lock()
	waiting := slices.Concat(c.cut[[2]string{a, b}], c.cut[[2]string{b, a}])
	clear(c.cut)
	c.mu.Unlock()
	if failed {
		c.nodes[a].exchange.Down(b, errors.New("out of reach"))
		c.nodes[b].exchange.Down(a, errors.New("out of reach"))
		return
	}
	for _, deliver := range waiting {
		deliver()
	}
}

func (n *testNode) Send(to string, msg []byte) {
	c := n.cluster
	c.mu.Lock()
	defer c.mu.Unlock()
	c.messages++
	exchange := c.nodes[to].exchange
	deliver := func() { _ = exchange.Message(n.name, msg) }
	path := [2]string{n.name, to}
	if waiting, isCut := c.cut[path]; isCut {
		c.cut[path] = append(waiting, deliver)
	} else {
		go deliver()
	}
}

func (n *testNode) Unreachable(node string) error {
	n.cluster.mu.Lock()
	defer n.cluster.mu.Unlock()
	if _, isCut := n.cluster.cut[[2]string{n.name, node}]; isCut {
		return errors.New("out of reach")
	}
	return nil
}

func (n *testNode) Members() (live, lost []Member) {
	n.cluster.mu.Lock()
	defer n.cluster.mu.Unlock()
	for _, name := range slices.Sorted(maps.Keys(n.members)) {
		live = append(live, Member{Name: name, Incarnation: n.members[name]})
	}
	return live, nil
}

func (*testNode) Backlog(string) int { return 0 }
func (*testNode) Unmet() error       { return nil }

func (c *testCluster) publish(node string) int64 {
	c.t.Helper()
	s := c.nodes[node].store
	draft, err := s.Draft(policy, []proto.Entry{{Name: "w", DType: "uint8", Shape: []int64{0}}}, nil)
	if err != nil {
		c.t.Fatal(err)
	}
	defer draft.Release()
	rec, err := s.commit(c.t.Context(), policy, proto.StoreRequest{Drafts: []proto.Draft{draft.ID()}, Metadata: json.RawMessage("{}")})
	if err != nil {
		c.t.Fatal(err)
	}
	return rec.Number
}

// awaitSilence returns once no message has been sent for that long.
func (c *testCluster) awaitSilence(quiet time.Duration) {
	c.t.Helper()
	for began, last := time.Now(), -1; ; time.Sleep(quiet) {
		c.mu.Lock()
		count := c.messages
		c.mu.Unlock()
		if count == last {
			return
		}
		if time.Since(began) > 20*time.Second {
			c.t.Fatalf("the nodes are still talking, after %d messages", count)
		}
		last = count
	}
}

// wait starts a fetch and lets it settle. The function that it returns checks which version it finds.
func (c *testCluster) wait(node string, newerThan int64) (finds func(want int64)) {
	ctx, cancel := context.WithTimeout(c.t.Context(), 30*time.Second)
	s := c.nodes[node].store
	var rec record
	ended := make(chan error, 1)
	go func() {
		var err error
		rec, err = s.await(ctx, policy, proto.StoreRequest{NewerThan: newerThan})
		ended <- err
	}()
	c.awaitSilence(50 * time.Millisecond)

	return func(want int64) {
		c.t.Helper()
		defer cancel()
		err := <-ended
		if err != nil || rec.Number != want {
			c.t.Fatalf("the fetch found version %d, want %d: %v", rec.Number, want, err)
		}
		c.awaitSilence(2 * retryPause)
	}
}

func TestAWaitingFetchHearsOfAVersionWhoseAnnouncementMissedIt(t *testing.T) {
	stories := map[string]func(c *testCluster) (version int64){
		"the publisher joined later": func(c *testCluster) int64 {
			c.start("late")
			c.gossip("late", "late")
			version := c.publish("late")
			c.gossip("worker", "worker", "trainer", "other", "late")
			return version
		},
		"the publisher met the worker only afterwards": func(c *testCluster) int64 {
			c.start("trainer")
			c.gossip("trainer", "trainer", "other")
			c.gossip("worker", "worker", "trainer", "other")
			c.awaitSilence(50 * time.Millisecond)
			version := c.publish("trainer")
			c.gossip("trainer", "worker", "trainer", "other")
			return version
		},
		"the publisher restarted": func(c *testCluster) int64 {
			c.start("trainer")
			c.gossip("trainer", "trainer")
			version := c.publish("trainer")
			c.gossip("worker", "worker", "trainer", "other")
			return version
		},
		"the links stalled": func(c *testCluster) int64 {
			c.cutLinks()
			version := c.publish("trainer")
			c.awaitSilence(50 * time.Millisecond)
			c.heal(false)
			return version
		},
		"the links failed": func(c *testCluster) int64 {
			c.cutLinks()
			version := c.publish("trainer")
			c.awaitSilence(50 * time.Millisecond)
			c.heal(true)
			return version
		},
		"the publisher went before the links were back": func(c *testCluster) int64 {
			c.cutLinks()
			version := c.publish("trainer")
			c.gossip("worker", "worker", "other")
			return version
		},
	}
	for name, story := range stories {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			c := newTestCluster(t, "trainer", "worker", "other")
			finds := c.wait("worker", 0)
			finds(story(c))
		})
	}
}

func TestAFetchThatIsCutOffWaitsInSilenceUntilTheLinksAreBack(t *testing.T) {
	t.Parallel()
	c := newTestCluster(t, "trainer", "worker", "other")
	first := c.publish("trainer")
	c.cutLinks()
	finds := c.wait("worker", first-1)
	c.awaitSilence(1200 * time.Millisecond)

	c.heal(false)
	finds(first)
}

func TestAFetchThatTimesOutNamesAMemberThatCannotTellItOfAVersion(t *testing.T) {
	t.Parallel()
	c := newTestCluster(t, "trainer", "worker", "other")
	c.cutLinks()
	c.publish("trainer")
	c.start("other") // It has forgotten the version, and with the worker it is a majority.
	c.gossip("other", "trainer", "worker", "other")

	ctx, cancel := context.WithTimeout(t.Context(), 200*time.Millisecond)
	defer cancel()
	_, err := c.nodes["worker"].store.await(ctx, policy, proto.StoreRequest{})
	if err == nil || !strings.Contains(err.Error(), `node "trainer" cannot be asked: it is out of reach`) {
		t.Fatalf("the fetch ended with: %v", err)
	}
}
