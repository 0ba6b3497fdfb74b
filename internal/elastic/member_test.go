package elastic

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"strings"
	"testing"
	"time"
)

// caller is a client that a test drives by hand, on a node of its own.
type caller struct {
	memory
	*Member
	faulty bool

	round      Round
	outcome    Outcome
	err, ended error
}

type nowhere struct{}

func (nowhere) Send(string, []byte) {}
func (nowhere) Wake(time.Time)      {}

func alone(node string) *Engine {
	e := New(Config{Node: node, Network: nowhere{}, Random: rand.New(rand.NewPCG(1, uint64(len(node)))).Uint64})
	e.SetNodes(origin, nil, true)
	return e
}

func (c *caller) Joined(Info)                    {}
func (c *caller) LeftOut(string)                 {}
func (c *caller) Abandon(string, Reason)         {}
func (c *caller) Regrouped(r Round, err error)   { c.round, c.err = r, err }
func (c *caller) Committed(o Outcome, err error) { c.outcome, c.err = o, err }
func (c *caller) Ended(err error)                { c.ended = err }

func (c *caller) WriteAt(p []byte, offset int64) (int, error) {
	if c.faulty {
		return 0, errors.New("a hole")
	}
	return c.memory.WriteAt(p, offset)
}

func (c *caller) join(t *testing.T, e *Engine, name string) *caller {
	t.Helper()
	var err error
	if c.Member, err = e.Join(origin, Options{Name: name, Create: true}, c, c); err != nil {
		t.Fatal(err)
	}
	e.Tick(origin)
	return c
}

func (c *caller) commit(ok bool) { c.Commit(origin, c.round.Number, c.round.Step, ok) }

func TestBadOptionsAreRefused(t *testing.T) {
	for _, o := range []Options{
		{},
		{Name: strings.Repeat("x", MaxName+1)},
		{Name: "x", MinSize: -1},
		{Name: "x", MinSize: MaxMembers + 1},
		{Name: "x", Grace: time.Millisecond},
		{Name: "x", Grace: 1 << 62},
		{Name: "x", StuckTimeout: -1},
	} {
		if _, err := alone("a").Join(origin, o, &memory{}, &caller{}); !errors.Is(err, ErrInvalid) {
			t.Error(o, err)
		}
	}
}

func TestRequestsGiveTheSameAnswerAgainAlsoAfterARestart(t *testing.T) {
	c := new(caller).join(t, alone("a"), "job")
	for _, ok := range []bool{true, false, true} {
		c.Regroup(origin, c.outcome.Step)
		first := c.round
		c.join(t, alone("a"), "job").Regroup(origin, c.outcome.Step)
		if c.round.Number != first.Number || c.round.Group != first.Group {
			t.Error(first, c.round)
		}
		for range 2 {
			c.outcome = Outcome{}
			c.commit(ok)
			if c.err != nil || c.outcome.Counted != ok {
				t.Error(ok, c.outcome, c.err)
			}
			c.join(t, alone("a"), "job")
		}
	}
	if c.outcome.Step != 2 {
		t.Error(c.outcome)
	}
}

func TestCallsOutOfOrderAreRefused(t *testing.T) {
	c := new(caller).join(t, alone("a"), "job")
	for _, number := range []uint64{1, 2} {
		c.err = nil
		if c.Commit(origin, number, 0, true); !errors.Is(c.err, ErrInvalid) {
			t.Error("a commit with no regroup:", c.err)
		}
	}

	c.Regroup(origin, 0)
	c.commit(true)
	if c.Regroup(origin, 0); !errors.Is(c.err, ErrInvalid) {
		t.Error("a regroup that has missed a step:", c.err)
	}
	if c.Regroup(origin, 1); c.err != nil {
		t.Error(c.err)
	}
}

func TestAGroupIsKnownToBeAbandonedBeforeItIsClaimed(t *testing.T) {
	e := alone("a")
	first, second := new(caller).join(t, e, "job"), new(caller).join(t, e, "job")
	second.Regroup(origin, 0)
	first.Regroup(origin, 0)
	if _, abandoned := e.Abandoned(first.round.Group); abandoned || len(first.round.Members) != 2 {
		t.Fatal(first.round)
	}
	second.commit(false)
	if cause, abandoned := e.Abandoned(first.round.Group); !abandoned || !strings.Contains(cause.Text, "failed") || cause.Culprit.Rank() != second.round.Rank {
		t.Error(cause)
	}
}

func TestARecordThatCannotBeWrittenEndsTheMemberAndItsVote(t *testing.T) {
	e := alone("a")
	first, second := new(caller).join(t, e, "job"), new(caller).join(t, e, "job")
	second.Regroup(origin, 0)
	first.Regroup(origin, 0)
	first.commit(true)
	second.faulty = true
	second.commit(true)
	if !errors.Is(second.ended, ErrInvalid) || first.outcome.Counted || !strings.Contains(first.Why(origin), "no majority") {
		t.Error(second.ended, first.outcome, first.Why(origin))
	}
}

func TestARecordServesOneJobOneNodeAndOneSession(t *testing.T) {
	e := alone("a")
	c := new(caller).join(t, e, "job")
	c.Regroup(origin, 0)
	for _, o := range []Options{{Name: "other"}, {Name: "job", Token: "other"}} {
		if _, err := alone("a").Join(origin, o, c, c); !errors.Is(err, ErrInvalid) {
			t.Error(o, err)
		}
	}

	again := (&caller{memory: c.memory}).join(t, e, "job")
	c.Exit(origin)
	if again.Commit(origin, 1, 0, true); !again.outcome.Counted || c.ended == nil {
		t.Error("a second session:", again.outcome, c.ended)
	}
	moved := (&caller{memory: again.memory}).join(t, alone("elsewhere"), "job")
	if moved.Commit(origin, 1, 0, true); moved.outcome.LeftOut == "" {
		t.Error("another node:", moved.outcome, moved.err)
	}
}

func TestANodeHasOnlySoManyJobsAndForgetsThoseThatHaveEnded(t *testing.T) {
	e := alone("a")
	var first *caller
	for i := range MaxJobs {
		first = new(caller).join(t, e, fmt.Sprint(i))
	}
	if c := new(caller).join(t, e, "one more"); !errors.Is(c.ended, ErrRefused) {
		t.Error(c.ended)
	}
	first.Exit(origin)
	if c := new(caller).join(t, e, "one more"); c.ended != nil {
		t.Error(c.ended)
	}
}

func TestCandidatesThatComeAndGoLeaveOnlySoManyVotes(t *testing.T) {
	e := alone("a")
	new(caller).join(t, e, "job")
	for range maxVoters + 10 {
		new(caller).join(t, e, "job").Exit(origin)
	}
	if voters := len(e.jobs[0].voters); voters > maxVoters {
		t.Error(voters)
	}
}
