package collective

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"slices"

	"p2pd/internal/dtype"
	"p2pd/internal/proto"
	"p2pd/internal/reduce"
	"p2pd/internal/region"
	"p2pd/internal/schedule"
	"p2pd/internal/trace"
)

const (
	maxDType = 4 << 10
	// maxSkipped bounds the numbers that a client may have used on calls that it was interrupted before posting.
	maxSkipped = 64
)

// call is one rank's part in a run.
type call struct {
	id     uint64
	rank   *Rank
	run    *run // nil once it has ended
	kind   schedule.Kind
	traced trace.Op

	sends, receives []int64
	inline          bool
	held, pulled    bool // the input is inline, but has not come
	in, out         region.Buffer
	inSize, outSize int64
	work            *region.Pool

	tickets    map[int64]ticket
	lastTicket int64
}

// Submit posts a collective.
func (r *Rank) Submit(f proto.Collective) error {
	g := r.group
	c, err := r.check(f)
	if err != nil {
		return fmt.Errorf("%v is malformed: %w", schedule.Kind(f.Kind), err)
	}
	c.in.Hold()
	c.out.Hold()
	r.session.calls[c.id] = c
	c.traced = trace.Op{ID: c.id, Record: trace.Record{Operation: trace.Operation(c.kind), Seq: f.Seq, Bytes: max(c.inSize, c.outSize), Peer: -1}}
	r.stream.Submit(&c.traced)
	r.skip(f.Seq-1, "was interrupted")
	g.called[r.number]++
	if run := g.run(f.Seq); run != nil {
		run.join(c, f.Call)
	} else {
		c.finish(*g.fault)
	}
	return nil
}

// Abstain fails a collective that will not be posted. It ignores one that has been after all.
func (r *Rank) Abstain(f proto.Abstain) error {
	if last := r.group.called[r.number]; f.Seq > last+maxSkipped {
		return fmt.Errorf("collective %d does not follow %d", f.Seq, last)
	}
	r.skip(f.Seq, "could not start it: "+proto.Clip(f.Reason))
	return nil
}

func (r *Rank) skip(through uint64, cause string) {
	for g := r.group; g.called[r.number] < through; {
		g.called[r.number]++
		if skipped := g.run(g.called[r.number]); skipped != nil {
			skipped.arrived++
			skipped.fail(failure{proto.Aborted, g.who(r.number) + " " + cause})
		}
	}
}

func (r *Rank) check(f proto.Collective) (*call, error) {
	s, ranks, kind := r.session, len(r.group.NodeOf), schedule.Kind(f.Kind)
	if last := r.group.called[r.number]; s.calls[f.Op] != nil || f.Seq <= last || f.Seq > last+maxSkipped {
		return nil, fmt.Errorf("operation %d is under way already, or number %d does not follow %d", f.Op, f.Seq, last)
	}
	if err := validate(f, ranks); err != nil {
		return nil, err
	}
	c := &call{id: f.Op, rank: r, kind: kind, sends: f.Sends, receives: f.Receives}
	c.inSize, c.outSize = specFor(f.Call, c).Buffers(r.number, ranks)
	if c.inline = max(c.inSize, c.outSize) <= proto.MaxInline; c.inline {
		if c.in.Memory, c.held = bytes.Clone(f.Data), f.Held; int64(len(f.Data)) != c.inSize && !f.Held {
			return nil, fmt.Errorf("%d bytes are inline, not %d", len(f.Data), c.inSize)
		}
		return c, nil
	}
	if c.work = s.regions.Work(f.Work); c.work == nil {
		return nil, fmt.Errorf("region %d is not a work area", f.Work)
	}
	var inErr, outErr error
	c.in, inErr = s.regions.Locate(f.In, c.inSize, c.work)
	c.out, outErr = s.regions.Locate(f.Out, c.outSize, c.work)
	return c, cmp.Or(inErr, outErr)
}

func validate(f proto.Collective, ranks int) error {
	kind, pairs := schedule.Kind(f.Kind), 0
	if kind == schedule.AllToAll {
		pairs = ranks
	}
	impossible := func(size int64) bool { return size < 0 || size > proto.MaxBlock || size%f.Element != 0 }
	element, _ := dtype.Size(f.DType)
	switch {
	case !kind.Valid() || f.Element <= 0 || len(f.DType) > maxDType:
		return errors.New("its kind or its dtype is impossible")
	case f.Root < 0 || f.Root >= ranks:
		return fmt.Errorf("the group has no rank %d", f.Root)
	case f.Blocks != nil && (!kind.Blocked() || len(f.Blocks) != ranks), len(f.Sends) != pairs, len(f.Receives) != pairs:
		return fmt.Errorf("its counts are not those of %d ranks", ranks)
	case impossible(f.Size) || slices.ContainsFunc(slices.Concat(f.Blocks, f.Sends, f.Receives), impossible):
		return errors.New("a size is not that of whole elements")
	case !kind.Reduces():
		return nil
	case element != f.Element:
		return fmt.Errorf("%q has no elements of %d bytes", f.DType, f.Element)
	}
	_, err := reduce.For(f.DType, reduce.Op(f.Reduction))
	return err
}

func specFor(agreed proto.Call, calls ...*call) schedule.Spec {
	spec := schedule.Spec{Kind: schedule.Kind(agreed.Kind), Root: agreed.Root, Size: agreed.Size, Blocks: agreed.Blocks}
	if spec.Kind == schedule.AllToAll {
		spec.Sends, spec.Receives = map[int][]int64{}, map[int][]int64{}
		for _, c := range calls {
			spec.Sends[c.rank.number], spec.Receives[c.rank.number] = c.sends, c.receives
		}
	}
	return spec
}

func (c *call) inlineBytes() int {
	if c.inline {
		return len(c.in.Memory)
	}
	return 0
}

// giveUp fails the run, with one cause for this rank and another for the rest.
func (c *call) giveUp(own, others failure) {
	r := c.run
	r.halt()
	c.finish(own)
	r.fail(others)
}

// finish tells the client. A failure with no code is success.
func (c *call) finish(f failure) {
	s := c.rank.session
	if c.run != nil && c.traced.Flags&trace.Met == 0 {
		c.traced.Blame(c.rank.group.laggard(c.run.seq))
	}
	c.run = nil
	c.in.Release()
	c.out.Release()
	delete(s.calls, c.id)
	c.traced.End(f.code)
	if f.code == proto.OK && c.inline {
		s.client.Result(proto.Result{Op: c.id, Data: c.out.Memory})
	} else {
		s.client.Done(proto.Done{Op: c.id, Code: f.code, Text: f.reason})
	}
}
