package fetch

import (
	"bytes"
	"errors"
	"slices"
	"strings"
	"testing"
	"time"

	"p2pd/internal/flow"
	"p2pd/internal/stripe"
)

const (
	testPieces    = 64
	testPieceSize = 8
)

// testNode has a real flow layer, on links that move a chunk only when the test says so.
type testNode struct {
	flow.Network
	name    string
	cluster *testCluster
	layer   *flow.Layer
	replica *Replica

	window      int64 // what its links measure
	unreachable error // what others hear of it
	expected    map[stripe.Key][]byte
	put         []stripe.Chunk
}

type testCluster struct {
	t        *testing.T
	nodes    map[string]*testNode
	messages []func() error
	now      time.Time
	round    *Round
}

func testPiece(i int) []byte { return bytes.Repeat([]byte{byte(i + 1)}, testPieceSize) }

// startFetch has "fetcher" fetch a version that "publisher" and "holder" have.
func startFetch(t *testing.T) *testCluster {
	c := &testCluster{t: t, nodes: map[string]*testNode{}, now: time.Unix(1e9, 0)}
	plan := Plan{Publisher: func(int) string { return "publisher" }}
	var hashes []byte
	for i := range testPieces {
		hash := Hash(testPiece(i))
		hashes = append(hashes, hash[:]...)
		plan.Pieces = append(plan.Pieces, i)
	}

	limits := Limits{PieceSize: testPieceSize, MinWindow: 4 * testPieceSize, MaxWindow: 32 * testPieceSize}
	for _, name := range []string{"fetcher", "publisher", "holder"} {
		n := &testNode{name: name, cluster: c, expected: map[stripe.Key][]byte{}}
		n.layer = flow.New(n, flow.DefaultLimits, 0)
		n.replica = NewNode(name, n.layer, limits, n).NewReplica(1, hashes)
		for i := range testPieces {
			if name == "fetcher" {
				n.replica.SetMemory(i, make([]byte, testPieceSize))
			} else {
				n.replica.Adopt(i, testPiece(i))
			}
		}
		c.nodes[name] = n
	}
	c.round = c.nodes["fetcher"].replica.Fetch(plan).NewRound(Sources{Holders: []string{"holder"}}, func() {})
	return c
}

func (n *testNode) Send(to string, msg []byte) {
	body := slices.Clone(msg[1:])
	n.cluster.messages = append(n.cluster.messages, func() error { return n.cluster.nodes[to].layer.Message(n.name, body) })
}

func (n *testNode) Recall(_ string, key stripe.Key) {
	n.put = slices.DeleteFunc(n.put, func(c stripe.Chunk) bool { return c.Key == key })
}

func (n *testNode) Put(_ string, c stripe.Chunk)                   { n.put = append(n.put, c) }
func (n *testNode) Expect(_ string, key stripe.Key, memory []byte) { n.expected[key] = memory }
func (n *testNode) Revoke(_ string, key stripe.Key)                { delete(n.expected, key) }
func (n *testNode) Window(string, int64) int64                     { return n.window }
func (n *testNode) Unreachable(node string) error                  { return n.cluster.nodes[node].unreachable }
func (n *testNode) Find(uint64, uint64) (*Replica, *Replica)       { return n.replica, nil }
func (*testNode) InFlight(string) int64                            { return 0 }
func (*testNode) BandwidthDelay(string) int64                      { return 0 }
func (*testNode) Flush(string)                                     {}
func (*testNode) SenderEnded(*Replica)                             {}

// settle steps the round and delivers messages until neither has more to do.
func (c *testCluster) settle() State {
	for {
		state := c.round.Step(c.now)
		if state != Busy && len(c.messages) == 0 {
			return state
		}
		messages := c.messages
		c.messages = nil
		for _, deliver := range messages {
			if err := deliver(); err != nil {
				c.t.Fatal(err)
			}
		}
	}
}

// cross moves all the chunks that a source has put, and returns how many.
func (c *testCluster) cross(from string) int {
	source, fetcher := c.nodes[from], c.nodes["fetcher"]
	chunks := source.put
	source.put = nil
	for _, chunk := range chunks {
		copy(fetcher.expected[chunk.Key], chunk.Data)
		delete(fetcher.expected, chunk.Key)
		fetcher.layer.Landed(from, chunk.Key)
		source.layer.Sent("fetcher", chunk.Key)
	}
	return len(chunks)
}

func TestTheWindowIsTwiceWhatTheSourceMeasuresWithinItsBounds(t *testing.T) {
	c := startFetch(t)
	for _, step := range []struct{ measured, underWay int }{{1, 4}, {5, 10}, {1000, 32}} {
		c.nodes["publisher"].window = int64(step.measured * testPieceSize)
		c.settle()
		crossed := c.cross("publisher")
		if crossed != step.underWay {
			t.Fatalf("%d pieces were under way on a path that holds %d, want %d", crossed, step.measured, step.underWay)
		}
	}
}

func TestASourceThatFailsIsReplacedAndNamed(t *testing.T) {
	faults := map[string]func(c *testCluster){
		"connection reset": func(c *testCluster) { c.nodes["fetcher"].layer.Down("publisher", errors.New("connection reset")) },
		"out of reach":     func(c *testCluster) { c.nodes["publisher"].unreachable = errors.New("out of reach") },
		"stopped sending":  func(c *testCluster) { c.now = c.now.Add(stallLimit) },
		"does not match": func(c *testCluster) {
			c.nodes["publisher"].put[0].Data = make([]byte, testPieceSize)
			c.cross("publisher")
		},
	}
	for cause, fault := range faults {
		t.Run(cause, func(t *testing.T) {
			c := startFetch(t)
			c.settle()
			fault(c)
			c.now = c.now.Add(WatchInterval)
			c.settle()
			if c.cross("publisher") > 0 || c.cross("holder") == 0 {
				t.Fatal("the fetch has not moved to the other holder")
			}

			c.nodes["holder"].replica.Close()
			state := c.settle()
			progress, err := c.round.Close()
			if state != Ended || !progress || !strings.HasPrefix(err.Error(), `node "publisher"`) || !strings.Contains(err.Error(), cause) {
				t.Fatalf("the round ended in state %d with progress %v and %v", state, progress, err)
			}
			for _, n := range c.nodes {
				if n.layer.Open() > 0 || len(n.expected) > 0 {
					t.Fatalf("%s has a flow or memory left", n.name)
				}
			}
		})
	}
}

func TestASourceThatIsWaitingItselfIsKeptLongerThanASilentOne(t *testing.T) {
	for name, each := range map[string]struct {
		frozen bool
		limit  time.Duration
	}{"frozen": {true, stallLimit}, "waiting": {false, waitLimit}} {
		t.Run(name, func(t *testing.T) {
			c := startFetch(t)
			follower := &testNode{name: "follower", cluster: c, expected: map[stripe.Key][]byte{}}
			c.nodes["follower"] = follower
			ahead := c.nodes["fetcher"].replica
			follower.layer = flow.New(follower, flow.DefaultLimits, 0)
			follower.replica = NewNode("follower", follower.layer, ahead.node.limits, follower).NewReplica(1, ahead.hashes)
			follower.replica.SetMemory(0, make([]byte, testPieceSize))

			// The node ahead is never stepped, so it gets no piece.
			leading := c.round
			plan := Plan{Pieces: []int{0}, Publisher: leading.fetch.plan.Publisher}
			c.round = follower.replica.Fetch(plan).NewRound(Sources{Ahead: []string{"fetcher"}}, func() {})
			start := c.now
			for c.settle(); c.round.LastAsked() == "fetcher" && c.now.Sub(start) < 2*waitLimit; c.settle() {
				c.now = c.now.Add(WatchInterval)
				if !each.frozen {
					ahead.owner.Lock()
					leading.sendKeepalives(c.now)
					ahead.owner.Unlock()
				}
			}

			waited := c.now.Sub(start)
			if waited <= each.limit || waited > each.limit+2*WatchInterval {
				t.Errorf("it waited %v, want %v", waited, each.limit)
			}
		})
	}
}
