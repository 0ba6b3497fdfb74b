package rendezvous

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"p2pd/internal/fifo"
)

// Network is how Groups reaches other nodes, its own, and the clock. It must not call back into Groups.
type Network interface {
	// Send delivers msg reliably and in order with all else that goes to the node, or else leads to Down.
	Send(node string, msg []byte)
	// Watch sets whether the loss of a node must lead to Down even while nothing is sent to it. Down turns that off.
	Watch(node string, on bool)
	// Open says that data will soon be exchanged with a node.
	Open(node string)
	// Incarnation returns the run of a node with which there are links, even idle ones, or 0.
	Incarnation(node string) uint64
	// Unreachable says why a node does not answer, or returns nil.
	Unreachable(node string) error
	// Wake asks for a Tick at that time, in place of any that was asked for before.
	Wake(at time.Time)
}

// GroupsConfig describes this node's part in groups.
type GroupsConfig struct {
	Node string
	// Site is the name of its site, if it has one. A group keeps the names with which it formed.
	Site string
	// Incarnation is different for each run of the node, and not 0. The nanoseconds of its start will do.
	Incarnation uint64
	// Grace is how long a client or a peer is waited for after a crash, and RestartWait how long after a drain.
	Grace, RestartWait time.Duration
}

// Groups holds one node's part in all groups. Only [Groups.Restarting] is safe for concurrent use.
type Groups struct {
	config       GroupsConfig
	network      Network
	started, now time.Time
	live, lost   []Member // each sorted by name

	claimants  map[string]*claimant // this node's claims, by the group's name
	registries map[string]*registry // the claims that it has been told of, likewise
	verdicts   map[string]*verdict  // the groups that have lately been cut off, likewise
	groups     map[uint64]*group    // by epoch
	ended      fifo.Queue[*group]   // oldest first
	attempts   uint64
	watchers   map[string]int // by node
	// cutOff holds the nodes whose links have failed here, and that may not know it, since they have said nothing since.
	cutOff map[string]bool

	timers     timers
	timersMade uint64

	// Restarting reads these two from any goroutine.
	draining atomic.Bool
	awaited  sync.Map // for each node that is expected back, how many groups expect it
}

// NewGroups returns a node that is in no group, and knows no other node.
func NewGroups(now time.Time, config GroupsConfig, network Network) *Groups {
	return &Groups{
		config: config, network: network, started: now, now: now,
		claimants: map[string]*claimant{}, registries: map[string]*registry{}, groups: map[uint64]*group{},
		watchers: map[string]int{}, cutOff: map[string]bool{}, verdicts: map[string]*verdict{},
		// A client may claim with the same nonce after a restart, so no two runs may number their attempts alike.
		attempts: config.Incarnation,
	}
}

// SetMembers says who is in the cluster, as [Cluster.Members] does. Groups keeps the slices.
func (gs *Groups) SetMembers(now time.Time, live, lost []Member) {
	gs.now = now
	before := membership{gs.live, gs.lost}
	gs.live, gs.lost = live, lost
	maps.DeleteFunc(gs.cutOff, func(node string, _ bool) bool { return !gs.members().of(node).known })
	gs.reviewVerdicts(before)

	for _, c := range inOrder(gs.claimants) {
		c.membersChanged(before)
	}
	for _, r := range inOrder(gs.registries) {
		r.membersChanged(before)
	}
}

// membership is the cluster as gossip had it at some time.
type membership struct{ live, lost []Member }

func (gs *Groups) members() membership { return membership{gs.live, gs.lost} }

// sighting is what gossip says of one node. The zero value is that of a stranger.
type sighting struct {
	known, live bool
	incarnation uint64
}

func (m membership) of(node string) sighting {
	byName := func(member Member, name string) int { return cmp.Compare(member.Name, name) }
	i, found := slices.BinarySearchFunc(m.live, node, byName)
	if found {
		return sighting{known: true, live: true, incarnation: m.live[i].Incarnation}
	}
	i, found = slices.BinarySearchFunc(m.lost, node, byName)
	if found {
		return sighting{known: true, incarnation: m.lost[i].Incarnation}
	}
	return sighting{}
}

// Down says that messages to and from a node may have been lost. restarted says that its next run has answered.
func (gs *Groups) Down(now time.Time, node string, cause error, restarted bool) {
	gs.now = now
	if !restarted {
		gs.cutOff[node] = true
	}
	for _, r := range inOrder(gs.registries) {
		r.forgetNode(node)
	}
	for _, g := range inOrder(gs.groups) {
		p := g.peerNamed(node)
		if p != nil {
			g.down(p, cause, restarted)
		}
	}
	for _, c := range inOrder(gs.claimants) {
		if isNoPath(cause) {
			c.reportNoPath(node, cause)
		}
		c.down(node)
	}
	if gs.watchers[node] > 0 {
		gs.network.Watch(node, true)
	}
}

// Message takes what another Groups sent, or this one sent to itself.
func (gs *Groups) Message(now time.Time, from string, encoded []byte) error {
	gs.now = now
	m, err := parseMessage(from, encoded)
	if err != nil {
		return err
	}
	delete(gs.cutOff, from)

	switch m.kind {
	case kindClaim:
		gs.registryFor(m.name).heardClaims(from, m)
	case kindWithdraw, kindDecline:
		gs.heardWithdrawal(from, m)
	case kindNoPath:
		gs.registries[m.name].heardNoPath(m)
	case kindListed, kindIntroduce, kindRefuse, kindCutOff, kindAccept:
		c := gs.claimants[m.name]
		if c != nil {
			c.hear(from, m)
		}
	case kindPropose:
		gs.heardProposal(from, m)
	case kindPing:
		gs.heardPing(from, m)
	default:
		return gs.passToGroup(from, m)
	}
	return nil
}

func (gs *Groups) passToGroup(from string, m message) error {
	g := gs.group(m.id)
	if g == nil {
		gs.disown(from, m)
		return nil
	}
	p := g.peerNamed(from)
	if p == nil {
		return fmt.Errorf("it holds no rank of group %q", g.name)
	}
	return g.hear(p, m)
}

// group returns nil if this node does not have that attempt.
func (gs *Groups) group(id groupID) *group {
	g := gs.groups[id.epoch]
	if g == nil || g.id != id {
		return nil
	}
	return g
}

// SharesGroup reports whether a node holds a rank of a group that has a rank here.
func (gs *Groups) SharesGroup(node string) bool {
	for _, g := range gs.groups {
		p := g.peerNamed(node)
		if p != nil && !p.gone() && g.state != Ended {
			return true
		}
	}
	return false
}

var (
	errDraining = errors.New("restarting")
	errAwaited  = errors.New("restarting, or its ranks have yet to reconnect after a restart")
)

// Restarting says why a node is being waited for, or returns nil. It may be called at any time, from any goroutine.
func (gs *Groups) Restarting(node string) error {
	if node == gs.config.Node && gs.draining.Load() {
		return errDraining
	}
	_, awaited := gs.awaited.Load(node)
	if awaited {
		return errAwaited
	}
	return nil
}

func (gs *Groups) countAwaited(node string, change int) {
	stored, _ := gs.awaited.Load(node)
	count, _ := stored.(int)
	if count+change == 0 {
		gs.awaited.Delete(node)
	} else {
		gs.awaited.Store(node, count+change)
	}
}

// watch sets one of the reasons for which a node may be watched. held is where its owner keeps that.
func (gs *Groups) watch(node string, held *bool, wanted bool) {
	if *held == wanted || node == gs.config.Node {
		return
	}
	*held = wanted

	if wanted {
		gs.watchers[node]++
		if gs.watchers[node] == 1 {
			gs.network.Watch(node, true)
		}
		return
	}
	gs.watchers[node]--
	if gs.watchers[node] == 0 {
		delete(gs.watchers, node)
		gs.network.Watch(node, false)
	}
}

func (gs *Groups) send(node string, m message) { gs.network.Send(node, m.encode()) }

// inOrder returns a map's values by key, so that a simulation runs the same way each time.
func inOrder[K cmp.Ordered, V any](all map[K]V) []V {
	values := make([]V, 0, len(all))
	for _, key := range slices.Sorted(maps.Keys(all)) {
		values = append(values, all[key])
	}
	return values
}
