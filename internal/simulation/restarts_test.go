package simulation

// These tests step the groups' state machine together with the real messages and collectives, through the promises of docs/restarts.md.

import (
	"bytes"
	"crypto/subtle"
	"fmt"
	"maps"
	"math/rand/v2"
	"strings"
	"testing"
	"time"

	"p2pd/chunk"
	"p2pd/internal/proto"
	"p2pd/internal/reduce"
	"p2pd/internal/schedule"
	"p2pd/rendezvous"
)

// maxJobRanks is enough for a group whose nodes form a tree.
const maxJobRanks = 20

// fate is how the daemons of one seed end.
type fate int

const (
	drains       fate = iota // at any step, so everything must succeed
	idleCrashes              // between the forming and the first operation, so everything must succeed
	crashes                  // at any step, among drains that may run out of time, so every operation must end
	smallCrashes             // at any step of a job that has only small collectives, so everything must succeed
	fates
)

// restartBugs can be planted.
type restartBugs struct {
	hastyDrains  bool // a draining daemon goes at once, and says that all was over
	forgetDoubts bool // a client does not say which sends a crashed daemon may have offered
	forgetInputs bool // a client does not keep its inputs of small collectives
	forgetFinal  bool // a client does not say which pieces are final
	hastyReports bool // a daemon reports a collective complete before it has written the results
	hastyLeaves  bool // a rank leaves at once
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
	quiet   time.Duration // between the forming and the first of them
	closes  bool          // each rank leaves as soon as its own operations have ended
}

func simulateRestarts(seed uint64, bugs restartBugs) *job {
	w := &world{Rand: rand.New(rand.NewPCG(seed, 1)), now: time.Unix(1e9, 0), seen: map[string]int{}}
	w.limits = chunk.Limits{Min: 4 << 10, Max: 16 << 10}
	w.flowLimits = w.scaledFlowLimits()
	j := &job{world: w, restartBugs: bugs, byName: map[string]*host{}, fate: fate(w.IntN(int(fates))), closes: w.oneIn(2)}
	j.latency = 100 * time.Microsecond << w.IntN(7)
	j.pace = j.latency << w.IntN(6)

	nodes, ranks := 1+w.IntN(4), 2+w.IntN(4)
	if w.oneIn(25) {
		nodes = maxJobRanks - 1 - w.IntN(3)
		ranks = nodes + w.IntN(2)
	}
	j.addHosts(nodes)
	j.addTrainers(ranks)
	steps := 2 + w.IntN(12)
	for range steps {
		j.planStep()
	}
	j.planRestarts(10*j.latency + time.Duration(steps)*j.pace)

	j.settle()
	j.checkEverythingEnded()
	return j
}

func (j *job) addHosts(count int) {
	for i := range count {
		h := &host{name: fmt.Sprintf("n%02d", i)}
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
			gone:  map[int]rendezvous.Departure{}, cut: map[int]string{}, sent: map[int]uint64{}, matched: map[int]uint64{},
		}
		if rank < len(j.hosts) && count >= len(j.hosts) {
			t.host = j.hosts[rank]
		}
		j.trainers = append(j.trainers, t)
		j.after(j.within(5*j.latency), t.connect)
	}
}

// planStep adds a message or a collective to the ranks' scripts.
func (j *job) planStep() {
	size := 1 + j.IntN([]int{8, 8, proto.MaxInline, 300 << 10}[j.IntN(4)])
	if j.fate == smallCrashes {
		size = min(size, 4<<10) // Larger ones may not be carried.
	}
	payload := func() []byte { return bytes.Clone(noise[j.IntN(1<<20):][:size]) }
	where := func() proto.Where { return []proto.Where{proto.Staged, proto.Shared}[j.IntN(2)] }

	if j.fate != smallCrashes && j.oneIn(2) {
		from, to := j.IntN(len(j.trainers)), j.IntN(len(j.trainers))
		data := payload()
		receive := &request{kind: receiving, peer: from, out: make([]byte, size), want: data, where: where()}
		send := &request{kind: sending, peer: to, in: data, receive: receive, where: where()}
		j.trainers[from].script = append(j.trainers[from].script, send)
		j.trainers[to].script = append(j.trainers[to].script, receive)
		return
	}

	// An all-reduce in place shows whether a collective that is posted again had touched its input.
	agreed := proto.Call{Kind: uint8(schedule.AllReduce), Reduction: uint8(reduce.Xor), DType: "uint8", Element: 1, Size: int64(size)}
	sum := make([]byte, size)
	for _, t := range j.trainers {
		data := payload()
		subtle.XORBytes(sum, sum, data)
		t.script = append(t.script, &request{kind: reducing, call: agreed, in: data, out: data, want: sum, where: where()})
	}
}

// planRestarts spreads some over the job's span. Later ones may find the last still under way.
func (j *job) planRestarts(span time.Duration) {
	var start time.Duration
	switch j.fate {
	case idleCrashes:
		start, j.quiet = 10*time.Second, time.Minute
	case smallCrashes:
		start, j.quiet = 10*time.Second+5*j.latency, 10*time.Second
	}
	for range 1 + j.IntN(4) {
		h := j.hosts[j.IntN(len(j.hosts))]
		j.after(start+j.within(span), func() { j.restart(h) })
		if j.oneIn(2) {
			start += j.within(time.Second)
		}
	}
}

func (j *job) restart(h *host) {
	d := h.daemon
	if d.ended {
		return
	}
	comeBack := func() {
		j.after(j.within(500*time.Millisecond), func() {
			if h.daemon == d {
				j.boot(h)
				j.after(j.within(100*time.Millisecond), j.gossip)
			}
		})
	}

	switch {
	case j.fate == drains:
		d.drain(j.now.Add(20*time.Second), comeBack)
	case j.fate == crashes && j.oneIn(3):
		d.drain(j.now.Add(j.within(20*j.latency)), comeBack)
	default:
		d.crash()
		comeBack()
	}
}

func (j *job) checkEverythingEnded() {
	for _, t := range j.trainers {
		if !t.formed && j.fate != crashes {
			j.violate("%v never saw the group form", t)
		}
		if t.closed && !t.over {
			j.violate("%v still lingers", t)
		}
		for _, r := range t.requests {
			switch {
			case !r.done:
				j.violate("%v: its %v is stuck", t, r)
			case r.failure != "" && j.fate != crashes:
				j.violate("%v: its %v failed: %s", t, r, r.failure)
			case strings.Contains(r.failure, "is cut off"):
				j.seen["cut off"]++
			case strings.Contains(r.failure, "in the middle of a collective"):
				j.seen["broken collective"]++
			}
		}
	}

	for _, h := range j.hosts {
		d := h.daemon
		if d.engine.Stored()+d.flows.Open() != 0 {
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
		"drain", "crash", "resume", "posted again", "unplaced", "success", "cut off", "broken collective",
		"kept input", "linger", "done again", "drained pieces", "marked pieces",
	} {
		if *seeds >= 400 && seen[what] == 0 {
			t.Errorf("no seed came across %q", what)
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
	for _, bugs := range []restartBugs{{hastyDrains: true}, {forgetDoubts: true}, {forgetInputs: true}, {forgetFinal: true}, {hastyReports: true}, {hastyLeaves: true}} {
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
