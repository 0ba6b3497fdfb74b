package simulation

// These tests step the groups' state machine together with the real messages and collectives, through the promises of docs/restarts.md.

import (
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"
	"time"

	"p2pd/chunk"
	"p2pd/internal/proto"
	"p2pd/rendezvous"
)

// maxJobRanks is enough for a group whose nodes form a tree.
const maxJobRanks = 20

// fate is how the daemons of one seed end.
type fate int

const (
	drains       fate = iota // at any step, so everything must succeed
	crashes                  // and drains, at any step once the group has formed, so everything must succeed
	earlyCrashes             // while it forms too, so every operation must end
	cancels                  // as crashes, and operations are cancelled, so the two ends of each must agree
)

var fates = []fate{drains, crashes, crashes, crashes, crashes, earlyCrashes, cancels, cancels}

// restartBugs can be planted in the clients. planted_test.go has those for the daemon.
type restartBugs struct {
	forgetLedgers   bool // a client does not say which messages it has had
	forgetInputs    bool // it does not keep its inputs of small collectives
	forgetSuccesses bool // it does not keep that larger ones have succeeded
	forgetFinal     bool // it does not say which pieces are final
	hastyReports    bool // a daemon reports outcomes as told before it has written them
	hastyLeaves     bool // a rank leaves at once
}

// job is one seed's group, and all that happens to it.
type job struct {
	*world
	restartBugs
	hosts    []*host
	byName   map[string]*host
	trainers []*trainer

	fate    fate
	latency time.Duration
	pace    time.Duration // between one rank's operations
	closes  bool          // each rank leaves as soon as its own operations have ended
	floats  bool          // reductions are sums, whose bits must be those of a run with no restart
	span    time.Duration // about how long the operations take

	waitsForEver bool // some operation rightly does
}

func simulateRestarts(seed uint64, bugs restartBugs) *job {
	j := planJob(seed, bugs)
	if j.floats {
		calm := planJob(seed, restartBugs{})
		calm.fate = drains
		calm.settle()
		j.expectSameAs(calm)
	}
	if j.fate == drains || j.fate == earlyCrashes {
		j.span += 10 * j.latency
		j.planRestarts()
	}
	j.settle()
	j.checkEverythingEnded()
	return j
}

func planJob(seed uint64, bugs restartBugs) *job {
	w := &world{Rand: rand.New(rand.NewPCG(seed, 1)), now: time.Unix(1e9, 0), seen: map[string]int{}}
	w.geography = newGeography(seed)
	w.limits = chunk.Limits{Min: 4 << 10, Max: 16 << 10}
	w.flowLimits = w.scaledFlowLimits()
	j := &job{world: w, restartBugs: bugs, byName: map[string]*host{}, fate: fates[w.IntN(len(fates))], closes: w.oneIn(2), floats: w.oneIn(6)}
	j.latency = 100 * time.Microsecond << w.IntN(7)
	j.pace = j.latency << w.IntN(4)

	nodes, ranks := 1+w.IntN(4), 2+w.IntN(4)
	if w.oneIn(25) {
		nodes = maxJobRanks - 1 - w.IntN(3)
		ranks = nodes + w.IntN(2)
	}
	j.addHosts(nodes)
	j.addTrainers(ranks)
	steps := 2 + w.IntN(10)
	for step := range steps {
		j.planStep(step)
	}
	j.span = 4*j.latency + time.Duration(steps)*j.pace/2
	return j
}

func (j *job) addHosts(count int) {
	for i := range count {
		h := &host{name: fmt.Sprintf("n%02d", i), site: j.drawSite()}
		j.hosts = append(j.hosts, h)
		j.byName[h.name] = h
		j.boot(h)
	}
	j.gossip()
}

func (j *job) addTrainers(count int) {
	for rank := range count {
		t := &trainer{
			job: j, host: j.hosts[j.IntN(len(j.hosts))], memory: &trainerMemories()[rank],
			claim: rendezvous.Claim{Group: "job", Rank: rank, Size: count, Nonce: fmt.Sprint(rank), At: j.now},
			gone:  map[int]rendezvous.Departure{}, sent: make([]uint64, count), peers: make([]proto.PeerRecord, count),
		}
		if rank < len(j.hosts) && count >= len(j.hosts) {
			t.host = j.hosts[rank]
		}
		j.trainers = append(j.trainers, t)
		j.after(j.within(5*j.latency), t.connect)
	}
}

// planRestarts spreads some over the job's span. Later ones may find the last still under way.
func (j *job) planRestarts() {
	var start time.Duration
	for range 1 + j.IntN(3) {
		j.after(start+j.within(j.span), j.restartAny)
		if j.oneIn(3) {
			start += j.within(time.Second)
		}
	}
}

// noteFormed begins the operations, which wait for every rank if nothing may fail, and the restarts that waited for that.
func (j *job) noteFormed(t *trainer) {
	if j.fate == drains || j.fate == earlyCrashes {
		j.after(0, t.step)
		return
	}
	if slices.ContainsFunc(j.trainers, func(t *trainer) bool { return !t.formed }) {
		return
	}
	for _, t := range j.trainers {
		j.after(j.within(j.pace), t.step)
	}
	j.planRestarts()
}

// strikeDelivery may end a daemon just as an output is being written, where planned times would seldom hit.
func (j *job) strikeDelivery() {
	if j.seen["struck in delivery"] < 3 && j.oneIn(8) {
		j.seen["struck in delivery"]++
		j.strike()
	}
}

func (j *job) strike() {
	if j.fate != drains {
		j.after(j.within(2*j.latency), j.restartAny)
	}
}

func (j *job) restartAny() { j.restart(j.hosts[j.IntN(len(j.hosts))]) }

// strikeRecovery may end another daemon while the operations are being done again, which planned times would seldom hit.
func (j *job) strikeRecovery() {
	if j.seen["struck in recovery"] < 4 && j.oneIn(3) {
		j.seen["struck in recovery"]++
		j.after(j.within(20*j.latency), j.restartAny)
	}
}

func (j *job) restart(h *host) {
	d := h.daemon
	if d.ended || d.groups.Draining() {
		return
	}
	comeBack := func() {
		j.after(j.within(500*time.Millisecond), func() {
			if h.daemon == d {
				j.move(h)
				j.boot(h)
				j.after(j.within(100*time.Millisecond), j.gossip)
			}
		})
	}

	if j.fate == drains || j.oneIn(5) {
		d.drain(comeBack)
	} else {
		d.crash()
		comeBack()
	}
}

// checkRequest holds one request to what its job's fate allows.
func (j *job) checkRequest(t *trainer, r *request) {
	other, mayFail := r.other, j.fate == earlyCrashes || j.fate == cancels
	// A message that fails before its match leaves the other end waiting.
	isUnmatched := r.kind == receiving && r.seq == 0 || r.kind == sending && other.seq == 0
	isDelivered := r.kind == sending && other.done && other.failure == ""
	switch {
	case !r.done && isUnmatched && other.failure != "":
		j.waitsForEver = true
	case !r.done:
		j.violate("%v: its %v is stuck", t, r)
	case r.failure != "" && !mayFail:
		j.violate("%v: its %v failed: %s", t, r, r.failure)
	case r.failure != "" && isDelivered && j.fate == cancels && !strings.Contains(r.failure, "is not known"):
		j.violate("%v: its %v was delivered, and failed: %s", t, r, r.failure)
	case strings.Contains(r.failure, "cancelled its send, or timed out, while"):
		j.seen["aborted receive"]++
	}
}

func (j *job) checkEverythingEnded() {
	for _, t := range j.trainers {
		if !t.formed && j.fate != earlyCrashes {
			j.violate("%v never saw the group form", t)
		}
		if t.closed && !t.over {
			j.violate("%v still lingers", t)
		}
		for _, r := range t.requests {
			j.checkRequest(t, r)
		}
	}

	for _, h := range j.hosts {
		d := h.daemon
		if d.engine.Stored()+d.flows.Open() != 0 && !j.waitsForEver {
			j.violate("%s still counts %d bytes of messages, and %d flows", h.name, d.engine.Stored(), d.flows.Open())
		}
		for _, other := range j.hosts {
			if d.groups.Restarting(other.name) != nil {
				j.violate("%s still waits for %s", h.name, other.name)
			}
		}
	}
}

func TestJobsOutliveTheirDaemons(t *testing.T) {
	seen := map[string]int{}
	for seed := *first; seed < *first+*seeds; seed++ {
		j := simulateRestarts(seed, restartBugs{})
		if j.violation != nil {
			t.Fatalf("seed %d: %v", seed, j.violation)
		}
		for what, count := range j.seen {
			seen[what] += count
		}
	}
	t.Log(seen)
	for _, what := range []string{
		"drain", "crash", "resume", "posted again", "unplaced", "success", "linger", "struck in recovery", "struck in delivery", "stopped trainer",
		"matched again", "rewound", "aborted receive", "kept input", "kept success", "saved output", "drained pieces", "marked pieces",
		"resumed across sites",
	} {
		if *seeds >= 400 && seen[what] == 0 {
			t.Errorf("no seed came across %q", what)
		}
	}
}

// In these, a rank comes back only to leave again, and its peer's sync says that it has left.
func TestSeedsThatHaveFoundRareFaults(t *testing.T) {
	for _, seed := range []uint64{4794, 19466} {
		if violation := simulateRestarts(seed, restartBugs{}).violation; violation != nil {
			t.Errorf("seed %d: %v", seed, violation)
		}
	}
}

func TestASeedAlwaysRestartsTheSameWay(t *testing.T) {
	for seed := range uint64(30) {
		a, b := simulateRestarts(seed, restartBugs{}), simulateRestarts(seed, restartBugs{})
		if !a.now.Equal(b.now) || a.posted != b.posted || !maps.Equal(a.seen, b.seen) {
			t.Fatalf("seed %d ran in two ways", seed)
		}
	}
}

func TestPlantedRestartBugsAreFound(t *testing.T) {
	for _, bugs := range []restartBugs{
		{forgetLedgers: true}, {forgetInputs: true}, {forgetSuccesses: true}, {forgetFinal: true}, {hastyReports: true}, {hastyLeaves: true},
	} {
		var violation error
		for seed := uint64(0); seed < 2000 && violation == nil; seed++ {
			violation = simulateRestarts(seed, bugs).violation
		}
		if violation == nil {
			t.Errorf("%+v went unnoticed", bugs)
		}
		t.Logf("%+v: %v", bugs, violation)
	}
}
