package recording

import (
	"context"

	"golang.org/x/sync/semaphore"

	"p2pd/internal/peer"
	"p2pd/internal/proto"
)

// join gives a client a run of its own for a shared recording, which it looks for on the request's nodes.
func (c *Controller) join(ctx context.Context, client Client, request proto.ProfileRequest) (proto.ProfileResult, error) {
	found, err := c.findShared(ctx, request)
	if err != nil {
		return proto.ProfileResult{}, err
	}

	r := &run{controller: c, recording: found.ID, joined: true, settings: found.Settings, turn: semaphore.NewWeighted(1)}
	for _, node := range found.Settings.Nodes {
		r.targets = append(r.targets, &target{node: node})
	}
	err = c.add(r, client, "")
	if err != nil {
		return proto.ProfileResult{}, err
	}

	result, err := r.command(ctx, r.targets, proto.ProfileStatus)
	if err != nil {
		r.forget()
	}
	return result, err
}

// findShared returns the newest recording that is shared as the request says.
func (c *Controller) findShared(ctx context.Context, request proto.ProfileRequest) (*shared, error) {
	targets, err := c.chooseTargets(request)
	if err != nil {
		return nil, err
	}
	ask := func(t *target) (*shared, error) { return sharedTopic.Ask(ctx, c.peers, t.node, request.SharedAs) }
	answers, failures := askTargets(targets, ask)

	// The nodes' clocks cannot be compared, so the first node that holds any decides which is newest.
	for _, t := range targets {
		if answers[t.node] != nil {
			return answers[t.node], nil
		}
	}
	for _, t := range targets {
		if failures[t.node] != nil {
			err := proto.Errorf(proto.PeerLost, "cannot ask node %q for the recording: %v", t.node, peer.Cause(failures[t.node]))
			return nil, proto.Blame(proto.AtNode(t.node), err)
		}
	}
	return nil, proto.Errorf(proto.Invalid, "there is no recording to join: none has been started, or its starter has closed it or exited")
}
