package elastic

import (
	"encoding/json"
	"errors"
	"slices"
	"strings"
	"testing"
	"time"

	"p2pd/internal/proto"
)

// scene is a scripted world, with the timers that a user would have.
type scene struct {
	*world
	t       *testing.T
	options Options
}

func newScene(t *testing.T, nodes int) *scene {
	s := &scene{newWorld(1, nodes), t, Options{Grace: 3 * time.Second, StuckTimeout: 20 * time.Second}}
	s.delay = 25 * time.Millisecond
	t.Cleanup(func() {
		if s.failure != "" {
			t.Error(s.failure)
		}
	})
	return s
}

// running returns a job that has had some steps with a worker on each node. Each has the rank of its node.
func running(t *testing.T, nodes int) *scene {
	s := newScene(t, nodes)
	for i := range nodes {
		k := s.add(i, i == 0)
		s.must(time.Minute, "a worker takes part", func() bool { return k.counted > 1 })
	}
	return s
}

func (s *scene) add(node int, create bool) *worker {
	o := s.options
	o.Create = create
	return s.spawn(s.nodes[node], o)
}

func (s *scene) must(limit time.Duration, what string, done func() bool) {
	s.t.Helper()
	if !s.await(limit, done) {
		s.t.Fatalf("not within %v: %s%s", limit, what, s.describe())
	}
}

// mustStep waits for a step with so many members to count at a worker.
func (s *scene) mustStep(limit time.Duration, k *worker, members int) {
	s.t.Helper()
	last := k.counted
	s.must(limit, "a step counts", func() bool {
		counted := k.counted > last
		last = k.counted
		return counted && len(k.round.Members) == members
	})
}

func (s *scene) status(node int) proto.ElasticStatus {
	s.t.Helper()
	all := s.nodes[node].daemon.engine.Status(s.now())
	if len(all) != 1 {
		s.t.Fatalf("the node has %d jobs", len(all))
	}
	return all[0]
}

func (s *scene) says(text string, parts ...string) {
	s.t.Helper()
	for _, part := range parts {
		if !strings.Contains(text, part) {
			s.t.Errorf("%q lacks %q", text, part)
		}
	}
}

func (s *scene) noStepFailed() {
	s.t.Helper()
	for _, k := range s.workers {
		if k.failed > 0 || len(k.leftOut) > 0 {
			s.t.Errorf("worker %d has had %d steps fail, and was left out: %q", k.options.PID, k.failed, k.leftOut)
		}
	}
}

// enterStep runs until a worker has just been given a step.
func (s *scene) enterStep(k *worker) {
	s.t.Helper()
	last := k.round.Number
	s.must(time.Second, "a step begins", func() bool { return k.round.Number > last })
}

func TestRegroupAndCommitTakeOneAndAHalfRoundTripsAndKeepTheGroup(t *testing.T) {
	s := running(t, 5)
	for _, k := range s.workers {
		k.work = 0
	}
	s.run(time.Second)
	k := s.workers[3]
	counted, group := k.counted, k.round.Group
	s.run(100 * 3 * s.delay)
	if steps := k.counted - counted; steps < 99 || k.round.Group != group {
		t.Errorf("%d steps, in %s and then %s", steps, group, k.round.Group)
	}
}

func TestJoiningAndLeavingCostNoStep(t *testing.T) {
	s := running(t, 4)
	for leaver := range 3 {
		k := s.workers[leaver]
		k.leaves = true
		s.must(time.Second, "it has left", func() bool { return k.dead })
		// Its daemon may go at once, as a job's own does.
		if k.ended != nil || k.node.daemon.engine.Needed(s.now()) {
			t.Fatal("its leaving is not done:", k.ended)
		}
		k.node.lose()
		s.mustStep(time.Second, s.workers[3], 3-leaver)
	}
	s.noStepFailed()
	if status := s.status(3); status.Joins != 4 || status.Departures != 3 || status.Departed[2].Cause != "left" {
		t.Errorf("%+v", status)
	}
}

func TestStepsGoOnWithinASecondOfAProcessDying(t *testing.T) {
	// Of two members, the one that is left has a majority only with the vote of the dead one's daemon.
	for _, size := range []int{2, 5} {
		for victim := range 2 {
			s := running(t, size)
			survivor := s.workers[1-victim]
			s.enterStep(survivor)
			s.workers[victim].die()
			if !s.nodes[victim].daemon.engine.Needed(s.now()) {
				t.Error("its daemon thinks that it may go")
			}
			s.mustStep(time.Second/2, survivor, size-1)
			s.says(survivor.abandonedFor, s.nodes[victim].name, "exited")
		}
	}
}

func TestStepsGoOnWithinASecondOfTheGraceWhenANodeFallsSilent(t *testing.T) {
	for victim := range 3 {
		s := running(t, 3)
		survivor := s.workers[(victim+1)%3]
		s.nodes[victim].lose()
		s.mustStep(s.options.Grace+time.Second, survivor, 2)
		if departed := s.status(survivor.node.index).Departed; len(departed) != 1 || departed[0].Cause != "silent" {
			t.Error(departed)
		}
	}
}

func TestDaemonsThatAreBackWithinTheGraceCostNothingWhereverTheyAreKilled(t *testing.T) {
	for fuse := 1; fuse <= 30; fuse++ {
		s := running(t, 3)
		for _, n := range s.nodes[:1+fuse%3] {
			n.daemon.fuse, n.daemon.downtime = fuse, s.options.Grace-100*time.Millisecond
		}
		s.run(time.Second)
		s.mustStep(2*s.options.Grace+time.Second, s.workers[0], 3)
		s.noStepFailed()
	}
}

func TestAClosedEngineLeavesItsMembersToTheNext(t *testing.T) {
	s := running(t, 3)
	n, k := s.nodes[1], s.workers[1]
	n.daemon.engine.Close()
	k.disconnect()
	s.run(time.Second)
	n.kill(0)
	s.mustStep(time.Second, k, 3)
	s.noStepFailed()
}

func TestAMinorityWaitsSaysWhyAndJoinsAgainAsANewcomer(t *testing.T) {
	s := running(t, 5)
	k := s.workers[0]
	k.timeout = 5 * time.Second
	s.split(s.nodes[0], s.nodes[1])
	s.run(time.Second)
	counted := k.counted
	s.mustStep(4*time.Second, s.workers[4], 3)
	s.must(10*time.Second, "it times out", func() bool { return k.timeouts > 0 })

	s.says(k.timedOutFor, "no majority: 2 of the job's 5 members", "n2, n3, n4")
	changes := s.nodes[0].changes
	if s.status(0).State != "no majority" || changes[len(changes)-1].State != "no majority" || k.counted != counted {
		t.Errorf("%+v", s.status(0))
	}

	s.heal()
	s.mustStep(3*time.Second, k, 5)
	s.says(strings.Join(k.leftOut, ""), "went on without this member", "silent")
}

func TestAMemberFindsItsJobAfterAllOthersHaveBeenReplaced(t *testing.T) {
	s := newScene(t, 4)
	for i := range 3 {
		s.add(i, i == 0)
	}
	k := s.workers[0]
	s.mustStep(time.Second, k, 3)
	s.split(s.nodes[0])
	heir := s.add(3, false)
	s.mustStep(10*time.Second, heir, 3)
	for _, other := range s.workers[1:3] {
		other.leaves = true
		s.must(time.Second, "it has left", func() bool { return other.dead })
		other.node.lose()
	}

	s.heal()
	s.mustStep(2*s.options.Grace, k, 2)
}

func TestOfTwoMembersThatCannotReachEachOtherOneIsLeftOutUntilTheyCan(t *testing.T) {
	s := running(t, 4)
	s.cutOneWay(s.nodes[1], s.nodes[2])
	s.mustStep(s.options.Grace+2*time.Second, s.workers[0], 3)
	s.run(10 * time.Second)
	if status := s.status(0); status.Departures != 1 || status.Departed[0].Cause != "cut off" {
		t.Errorf("%+v", status)
	}
	s.says(s.status(2).Why, "gets no messages from n1")

	s.heal()
	s.mustStep(2*time.Second, s.workers[0], 4)
}

func TestBelowItsLeastSizeAJobWaits(t *testing.T) {
	s := newScene(t, 3)
	s.options.MinSize, s.options.StuckTimeout = 3, time.Second
	founder := s.add(0, true)
	s.options.MinSize = 1 // the founder's counts
	s.add(1, false)
	s.run(10 * time.Second)
	if status := s.status(1); status.State != "waiting" || founder.round.Number != 0 {
		t.Fatalf("%+v", status)
	}
	s.says(founder.session.member.Why(s.now()), "2 of the 3 members")

	third := s.add(2, false)
	s.mustStep(time.Second, founder, 3)
	third.die()
	s.must(time.Second, "it waits again", func() bool { return s.status(0).State == "waiting" })
}

func TestAStuckMemberIsLeftOutToldAndTakenBack(t *testing.T) {
	for name, reached := range map[string]func(*worker) bool{
		"between steps":         func(k *worker) bool { return k.pending == commitRequest },
		"before its collective": func(k *worker) bool { return k.pending == regroupRequest },
		"before its commit":     func(k *worker) bool { return k.exchange != nil },
	} {
		t.Run(name, func(t *testing.T) {
			s := running(t, 3)
			stuck := s.workers[0]
			for _, k := range s.workers {
				k.timeout = s.options.StuckTimeout / 3 // after which each asks again
			}
			s.must(time.Minute, "it gets there", func() bool { return reached(stuck) })
			stuck.stalled = s.elapsed + time.Minute
			s.run(s.options.StuckTimeout - time.Second)
			if len(stuck.leftOut) > 0 {
				t.Fatal("too soon")
			}
			if other := s.workers[1]; other.pending != noRequest {
				s.says(other.session.member.Why(s.now()), "members on n0 have yet to")
			}

			s.mustStep(s.options.Grace+3*time.Second, s.workers[1], 2)
			s.says(strings.Join(stuck.leftOut, ""), "stuck")
			s.mustStep(time.Minute, stuck, 3)
			if departures := s.status(1).Departures; departures != 1 {
				t.Error(departures)
			}
		})
	}
}

// withNewcomers returns a job whose founder stalls just as two others are admitted.
func withNewcomers(t *testing.T) *scene {
	s := newScene(t, 3)
	s.options.MinSize = 3
	founder := s.add(0, true)
	founder.stalled = 2 * time.Minute
	s.add(1, false)
	s.add(2, false)
	s.run(time.Second)
	if members := s.status(0).Members; len(members) != 3 {
		t.Fatal(members)
	}
	return s
}

func TestNewcomersWaitForTheOnlyMemberWithTheState(t *testing.T) {
	s := withNewcomers(t)
	s.split(s.nodes[0])
	s.run(time.Minute)
	s.says(s.status(1).Why, "holds the state", "n0")
	s.heal()
	s.mustStep(2*time.Minute, s.workers[1], 3)
	s.noStepFailed()
}

func TestAJobEndsWithTheLastMemberThatHasTheState(t *testing.T) {
	s := withNewcomers(t)
	s.workers[0].die()
	s.run(time.Second)
	for _, k := range s.workers[1:] {
		if !errors.Is(k.ended, ErrEnded) {
			t.Error(k.ended)
		}
	}
}

func TestAJobWithNoMajorityCanBeFoundedAgain(t *testing.T) {
	s := running(t, 2)
	old := s.workers[0]
	old.timeout = 5 * time.Second
	s.nodes[1].lose()
	s.must(time.Minute, "it times out", func() bool { return old.timeouts > 0 })
	old.leaves = true
	old.post(leaveRequest)
	s.must(time.Millisecond, "it has left", func() bool { return old.dead })

	s.gossip()
	s.options.Step = old.step
	again := s.add(0, true)
	s.mustStep(time.Second, again, 1)
	if again.job == old.job || again.step != old.step+1 {
		t.Errorf("job %v at step %d follows %v at %d", again.job, again.step, old.job, old.step)
	}
}

func TestOfManyCreatorsOneFounds(t *testing.T) {
	s := newScene(t, 4)
	for i := range 8 {
		s.add(i%4, true)
	}
	s.mustStep(3*time.Second, s.workers[0], 8)
	if len(s.history) != 1 {
		t.Error(s.jobs())
	}
}

func TestWithNoCreatorTheSearchGoesOnAndSaysWhy(t *testing.T) {
	s := newScene(t, 3)
	s.nodes[2].lose()
	k := s.add(0, false)
	s.run(4 * time.Second)
	if status := s.status(0); status.State != "searching" || status.Candidates != 1 {
		t.Errorf("%+v", status)
	}
	s.says(k.session.member.Why(s.now()), `knows a live job "job"`, "no answer has come from n2")

	k.die()
	if searches := s.nodes[0].daemon.engine.searches; len(searches) > 0 {
		t.Error("the search outlives its member")
	}
}

func TestADaemonThatHasMetNobodyWaitsBeforeItFounds(t *testing.T) {
	s := newScene(t, 2)
	first := s.add(0, true)
	s.run(time.Second)
	s.nodes[1].daemon.engine.SetNodes(s.now(), nil, false)
	second := s.add(1, true)
	s.run(s.options.Grace - time.Second)
	s.gossip()
	s.mustStep(time.Second, second, 2)
	if second.job != first.job {
		t.Error(s.jobs())
	}
}

func TestAWrongTokenNeitherJoinsNorFounds(t *testing.T) {
	s := newScene(t, 2)
	s.options.Token = "right"
	s.add(0, true)
	s.run(time.Second)
	right := s.add(1, false)
	s.options.Token = "wrong"
	wrong := []*worker{s.add(0, false), s.add(1, true)}
	s.mustStep(time.Second, right, 2)
	for _, k := range wrong {
		if !errors.Is(k.ended, ErrRefused) || !strings.Contains(k.ended.Error(), "token") {
			t.Error(k.ended)
		}
	}
}

func TestTwoJobsOfOneNameStayApartAndBothAreReported(t *testing.T) {
	s := newScene(t, 3)
	s.split(s.nodes[0])
	a, b := s.add(0, true), s.add(1, true)
	s.mustStep(5*time.Second, a, 1)
	s.mustStep(time.Second, b, 1)
	s.heal()
	s.gossip()
	s.run(3 * time.Second)

	if got := s.status(0).Rivals; !slices.Equal(got, []proto.ElasticRival{{ID: b.job.String(), Node: "n1"}}) {
		t.Error(got)
	}
	if got := s.status(1).Rivals; !slices.Equal(got, []proto.ElasticRival{{ID: a.job.String(), Node: "n0"}}) {
		t.Error(got)
	}
	third := s.add(2, false)
	s.must(time.Second, "it is refused", func() bool { return errors.Is(third.ended, ErrRefused) })
	s.says(third.ended.Error(), a.job.String(), b.job.String())
	s.mustStep(time.Second, a, 1)
}

func TestNothingIsLeftOfAJobAfterAWhile(t *testing.T) {
	s := running(t, 4)
	s.workers[0].leaves = true
	s.run(time.Second)
	s.split(s.nodes[1])
	for _, k := range s.workers {
		k.die()
	}
	s.run(linger + time.Minute)
	for _, n := range s.nodes {
		if e := n.daemon.engine; len(e.jobs)+len(e.searches) > 0 || e.Needed(s.now()) {
			t.Error(n.name, "has something left")
		}
	}
	if len(s.events) > 0 {
		t.Error("timers still run")
	}
}

func TestAFullJobKeepsOneMoreWaitingAndSendsFourReportsAStep(t *testing.T) {
	const nodes = 8
	s := newScene(t, nodes)
	s.options.MinSize = MaxMembers
	for i := range MaxMembers {
		s.add(i%nodes, i == 0).work = 50 * time.Millisecond
	}
	k := s.workers[0]
	s.mustStep(5*time.Second, k, MaxMembers)
	late := s.add(1, false)
	s.run(time.Second / 2)
	s.says(late.session.member.Why(s.now()), "256 members, which is the most")

	counted, messages := k.counted, s.messages
	s.run(time.Second / 2)
	const pairs, beats = nodes * (nodes - 1), 2
	if most := pairs * (4*(k.counted-counted+1) + 2*beats); s.messages-messages > most {
		t.Errorf("%d messages for %d steps", s.messages-messages, k.counted-counted)
	}

	s.workers[7].die()
	s.mustStep(2*time.Second, late, MaxMembers)
}

func TestStatusAsJSON(t *testing.T) {
	s := running(t, 3)
	s.workers[2].die()
	s.run(time.Second)
	encoded, err := json.Marshal(s.status(0))
	if err != nil {
		t.Fatal(err)
	}
	s.says(string(encoded), `{"node":"n0"`, `"id":"`+s.workers[0].job.String(), `"cause":"exited"`, `"state":"running"`, `"stuck_seconds":20`, `"rivals":[]`)
}
