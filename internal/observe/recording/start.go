package recording

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/dustin/go-humanize"
	"golang.org/x/sync/semaphore"

	"p2pd/internal/abridge"
	"p2pd/internal/awake"
	"p2pd/internal/proto"
)

const (
	minBuffer, defaultBuffer = 64 << 10, 16 << 20
	maxRuns                  = 64
	maxName                  = 128

	// Nobody may be left to end a named profile. So it stops by itself, and goes once it has been unused for a while after that.
	namedDuration, namedRetention = 10 * time.Minute, time.Hour
	maxDuration                   = 365 * 24 * time.Hour

	// A few renewals in a row may be lost.
	renewalsPerLease = 5
)

func (c *Controller) start(ctx context.Context, client Client, request proto.ProfileRequest) (proto.ProfileResult, error) {
	targets, err := c.chooseTargets(request)
	if err != nil {
		return proto.ProfileResult{}, err
	}
	s, err := c.chooseSettings(client, request, targets)
	if err != nil {
		return proto.ProfileResult{}, err
	}

	if earlier, err := c.use(keyOf(client, request.Name, 0)); err == nil {
		if err := earlier.makeWay(ctx); err != nil {
			return proto.ProfileResult{}, err
		}
	}

	r := &run{controller: c, settings: s, targets: targets, turn: semaphore.NewWeighted(1)}
	if err := c.add(r, client, request.Name); err != nil {
		return proto.ProfileResult{}, err
	}
	result, err := r.command(ctx, targets, proto.ProfileStart)
	if err != nil {
		r.forget()
	}
	return result, err
}

func (c *Controller) chooseTargets(request proto.ProfileRequest) ([]*target, error) {
	live, lost := c.cluster.Members()
	isLive := map[string]bool{}
	for _, m := range lost {
		isLive[m.Name] = false
	}
	for _, m := range live {
		isLive[m.Name] = true
	}
	members := slices.Sorted(maps.Keys(isLive))

	nodes := slices.Compact(slices.Sorted(slices.Values(request.Nodes)))
	switch {
	case request.All && len(nodes) > 0:
		return nil, proto.Errorf(proto.Invalid, "ask for some nodes or for all, not for both")
	case request.All:
		nodes = members
	case len(nodes) == 0:
		nodes = []string{c.recorder.node}
	}

	var targets []*target
	for _, node := range nodes {
		alive, known := isLive[node]
		reachable := alive || c.cluster.SharesJob(node) // Links may reach what gossip has lost.
		if !known && !reachable {
			return nil, proto.Errorf(proto.Invalid, "there is no node %.128q: the members are %s", node, abridge.List(members, maxNamed))
		}
		targets = append(targets, &target{node: node, lost: !reachable})
	}
	return targets, nil
}

func (c *Controller) chooseSettings(client Client, request proto.ProfileRequest, targets []*target) (settings, error) {
	var nodes int64
	for _, t := range targets {
		if !t.lost {
			nodes++
		}
	}
	nodes = max(nodes, 1)
	usual := max(minBuffer, min(defaultBuffer, defaultGathered/nodes))
	largest := maxGathered / nodes

	s := settings{
		Owner:          fmt.Sprintf("a client of user %d on node %q", client.User, c.recorder.node),
		Bytes:          cmp.Or(request.BufferBytes, usual),
		OperationsOnly: request.OperationsOnly,
		Duration:       time.Duration(request.Seconds * float64(time.Second)),
		Lease:          c.lease,
	}
	if request.Name != "" {
		s.Owner = fmt.Sprintf("%q of user %d on node %q", request.Name, client.User, c.recorder.node)
		s.Duration = cmp.Or(s.Duration, namedDuration)
	}

	if request.SharedAs != "" {
		s.SharedAs = request.SharedAs
		for _, t := range targets {
			s.Nodes = append(s.Nodes, t.node)
		}
	}

	switch {
	case len(request.Name) > maxName || len(request.SharedAs) > maxName:
		return settings{}, proto.Errorf(proto.Invalid, "a recording's name has at most %d bytes", maxName)
	case request.Seconds < 0 || request.Seconds > maxDuration.Seconds():
		return settings{}, proto.Errorf(proto.Invalid, "a recording's duration is above 0 and at most a year")
	case s.Bytes < minBuffer || s.Bytes > largest:
		return settings{}, proto.Errorf(proto.Invalid, "a buffer has at least %s, and those of all the nodes together at most %s: here, %s each",
			humanize.IBytes(minBuffer), humanize.IBytes(maxGathered), humanize.IBytes(uint64(largest)))
	}
	return s, nil
}

// makeWay discards a named profile for another of its name, unless it is still running somewhere.
func (r *run) makeWay(ctx context.Context) error {
	status, _ := r.command(ctx, r.targets, proto.ProfileStatus) // One that no node holds is no obstacle.
	running := func(n proto.RecordingStatus) bool { return n.State == proto.Recording || n.State == proto.Paused }
	if slices.ContainsFunc(status.Nodes, running) {
		return proto.Errorf(proto.Refused, "your recording %q has not stopped: stop it, or give this one another name", r.key.name)
	}

	_, err := r.command(ctx, r.targets, proto.ProfileDiscard)
	return err
}

// add makes a profile known, and ties its life to its owner's.
func (c *Controller) add(r *run, client Client, name string) error {
	c.mu.Lock()
	defer c.mu.Unlock()

	c.lastID++
	r.id = c.lastID
	r.key = keyOf(client, name, r.id)
	switch {
	case c.runs[r.key] != nil:
		return proto.Errorf(proto.Refused, "another recording named %q has just started", name)
	case len(c.runs) >= maxRuns:
		return proto.Errorf(proto.Limit, "the clients of this daemon have %d recordings, which is the limit", maxRuns)
	}

	owner := client.Context
	if name != "" {
		owner = c.ctx
	}
	var ctx context.Context
	ctx, r.end = context.WithCancel(owner)
	r.expires = awake.Now().Add(r.settings.Duration + namedRetention)
	c.runs[r.key] = r
	if r.joined {
		context.AfterFunc(ctx, r.forget)
		return nil
	}

	r.recording = recordingID{Starter: c.recorder.node, Number: r.id}
	c.workers.Go(func() { r.keepAlive(ctx) })
	return nil
}

// keepAlive renews the leases until ctx ends or the profile expires, and then discards it everywhere.
func (r *run) keepAlive(ctx context.Context) {
	defer r.tellAll(proto.ProfileDiscard)
	defer r.forget()

	renewals := time.NewTicker(r.settings.Lease / renewalsPerLease)
	defer renewals.Stop()
	for !r.expired() {
		select {
		case <-ctx.Done():
			return
		case <-renewals.C:
			r.tellAll(proto.ProfileStatus)
		}
	}
}

func (r *run) tellAll(action string) {
	for _, t := range r.targets {
		if !t.lost {
			commandTopic.Tell(r.controller.peers, t.node, command{Action: action, ID: r.recording})
		}
	}
}

func (r *run) expired() bool {
	r.controller.mu.Lock()
	defer r.controller.mu.Unlock()
	return r.key.name != "" && awake.Now().After(r.expires)
}

// forget ends the profile, and frees its name. It may be repeated.
func (r *run) forget() {
	c := r.controller
	c.mu.Lock()
	defer c.mu.Unlock()
	r.end()
	if c.runs[r.key] == r {
		delete(c.runs, r.key)
	}
}
