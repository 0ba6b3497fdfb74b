package recording

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"p2pd/internal/abridge"
	"p2pd/internal/peer"
	"p2pd/internal/proto"
)

var errLost = errors.New("it had left the cluster, or was lost, before the start")

// command has some of the nodes carry out an action. It fails only if none does.
func (r *run) command(ctx context.Context, targets []*target, action string) (proto.ProfileResult, error) {
	if err := r.turn.Acquire(ctx, 1); err != nil {
		return proto.ProfileResult{}, err
	}
	defer r.turn.Release(1)

	statuses, failures := askTargets(targets, func(t *target) (proto.RecordingStatus, error) { return r.commandOne(ctx, t, action) })
	result := proto.ProfileResult{ID: r.id}
	for _, t := range targets {
		result.Nodes = append(result.Nodes, statusOf(t, statuses[t.node], failures[t.node]))
	}

	resumable := func(n proto.RecordingStatus) bool { return n.State != proto.Stopped }
	switch {
	case action == proto.ProfileDiscard && len(targets) == len(r.targets):
		r.forget()
		return result, nil
	case ctx.Err() != nil:
		return result, ctx.Err()
	case action == proto.ProfileResume && !slices.ContainsFunc(result.Nodes, resumable):
		return result, proto.Errorf(proto.Invalid, "the recording has stopped for good: start another")
	}
	return result, errIfNoneAnswered(result.Nodes)
}

func (r *run) commandOne(ctx context.Context, t *target, action string) (proto.RecordingStatus, error) {
	c := command{Action: action, ID: r.recording}
	if action == proto.ProfileStart {
		c.Settings = r.settings
	}
	if action == proto.ProfileRelease && t.drained != nil {
		c.Released = &t.drained.cut
		t.clock = t.drained.clock
		t.drained = nil
	}

	status, err := commandTopic.Ask(ctx, r.controller.peers, t.node, c)
	if action == proto.ProfileStart && err == nil {
		t.clock, _ = r.controller.readClock(ctx, t.node) // The reading at the export will do alone.
	}
	if action == proto.ProfileStart && peer.Declined(err) {
		t.refusal = err
	}
	return status, err
}

// askTargets asks all at once, but for those that are known to hold no recording. It needs the run's turn.
func askTargets[A any](targets []*target, ask func(*target) (A, error)) (map[string]A, map[string]error) {
	var nodes []string
	byNode := map[string]*target{}
	for _, t := range targets {
		nodes = append(nodes, t.node)
		byNode[t.node] = t
	}

	return peer.Each(nodes, func(node string) (none A, _ error) {
		t := byNode[node]
		switch {
		case t.lost:
			return none, errLost
		case t.refusal != nil:
			return none, t.refusal
		}
		return ask(t)
	})
}

// statusOf is what a client is told of one node.
func statusOf(t *target, status proto.RecordingStatus, err error) proto.RecordingStatus {
	if err != nil {
		return proto.RecordingStatus{Node: t.node, State: proto.Missing, Error: peer.Cause(err).Error()}
	}
	status.Owner = ""
	return status
}

func errIfNoneAnswered(nodes []proto.RecordingStatus) error {
	var causes []string
	for _, n := range nodes {
		if n.Error == "" {
			return nil
		}
		causes = append(causes, fmt.Sprintf("node %q: %s", n.Node, n.Error))
	}
	err := proto.Errorf(proto.PeerLost, "%s", abridge.List(causes, maxNamed))
	if len(nodes) == 0 {
		return err
	}
	return proto.Blame(proto.AtNode(nodes[0].Node), err)
}
