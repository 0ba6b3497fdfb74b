package daemon

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/dustin/go-humanize"

	"p2pd/internal/abridge"
	"p2pd/internal/proto"
	"p2pd/rendezvous"
)

func (s *session) startProfile(ctx context.Context, request proto.ProfileRequest) (result proto.ProfileResult, err error) {
	p, err := s.planProfile(request)
	if err != nil {
		return result, err
	}
	earlier, _, _ := s.findProfile(proto.ProfileRequest{Name: request.Name})
	if earlier != nil {
		if err := earlier.makeWay(ctx); err != nil {
			return result, err
		}
	}
	if err := s.adopt(p); err != nil {
		return result, err
	}
	if result, err = p.act(ctx, p.nodes, proto.ProfileStart); err != nil || ctx.Err() != nil {
		p.forget()
	}
	return result, err
}

// makeWay discards a named recording for another of its name, unless it is still running somewhere.
func (p *profiling) makeWay(ctx context.Context) error {
	state, _ := p.act(ctx, p.nodes, proto.ProfileStatus) // one that no node holds is no obstacle
	if slices.ContainsFunc(state.Nodes, func(n proto.RecordingStatus) bool { return n.State == proto.Recording || n.State == proto.Paused }) {
		return proto.Errorf(proto.Refused, "your recording %q has not stopped: stop it, or give this one another name", p.key.name)
	}
	if ctx.Err() != nil {
		return ctx.Err()
	}
	_, err := p.act(ctx, p.nodes, proto.ProfileDiscard)
	return err
}

func (s *session) planProfile(request proto.ProfileRequest) (*profiling, error) {
	d := s.daemon
	nodes, err := d.chooseNodes(request)
	if err != nil {
		return nil, err
	}
	asked := int64(len(slices.DeleteFunc(slices.Clone(nodes), func(n *profiled) bool { return n.absent != nil })))
	most := maxGathered / max(1, asked)
	o := order{
		Action: proto.ProfileStart, Bytes: cmp.Or(request.BufferBytes, max(minBuffer, min(defaultBuffer, defaultGathered/max(1, asked)))), OperationsOnly: request.OperationsOnly,
		Duration: time.Duration(request.Seconds * float64(time.Second)), Lease: d.config.Grace,
		Owner: fmt.Sprintf("a client of user %d on node %q", s.user, d.config.Name),
	}
	if request.Name != "" {
		o.Owner, o.Duration = fmt.Sprintf("%q of user %d on node %q", request.Name, s.user, d.config.Name), cmp.Or(o.Duration, namedDuration)
	}
	switch {
	case len(request.Name) > maxProfileName:
		return nil, proto.Errorf(proto.Invalid, "a recording's name has at most %d bytes", maxProfileName)
	case request.Seconds < 0 || request.Seconds > maxDuration.Seconds():
		return nil, proto.Errorf(proto.Invalid, "a recording's duration is above 0 and at most a year")
	case o.Bytes < minBuffer || o.Bytes > most:
		return nil, proto.Errorf(proto.Invalid, "a buffer has at least %s, and those of all the nodes together at most %s: here, %s each",
			humanize.IBytes(minBuffer), humanize.IBytes(maxGathered), humanize.IBytes(uint64(most)))
	}
	return &profiling{daemon: d, key: s.profileKey(request.Name, 0), order: o, nodes: nodes}, nil
}

func (d *Daemon) chooseNodes(request proto.ProfileRequest) (nodes []*profiled, err error) {
	live, lost := d.cluster.Members()
	d.mu.Lock()
	defer d.unlock()
	names := request.Nodes
	switch {
	case request.All && len(names) > 0:
		return nil, proto.Errorf(proto.Invalid, "ask for some nodes or for all, not for both")
	case request.All:
		for _, m := range slices.Concat(live, lost) {
			names = append(names, m.Name)
		}
	case len(names) == 0:
		names = []string{d.config.Name}
	}
	for _, name := range slices.Compact(slices.Sorted(slices.Values(names))) {
		named, n := func(m rendezvous.Member) bool { return m.Name == name }, &profiled{name: name}
		switch {
		case slices.ContainsFunc(live, named) || d.groups.Watches(name): // links may reach what gossip has lost
		case slices.ContainsFunc(lost, named):
			n.absent = errors.New("it had left the cluster, or was lost, before the start")
		default:
			return nil, proto.Errorf(proto.Invalid, "there is no node %.128q: the members are %s", name, abridge.List(slices.Sorted(slices.Values(d.askable)), maxNamed))
		}
		nodes = append(nodes, n)
	}
	return nodes, nil
}

// adopt makes a recording known, and ties its life to its owner's.
func (s *session) adopt(p *profiling) error {
	d := s.daemon
	d.mu.Lock()
	defer d.unlock()
	p.order.ID = d.newID()
	owner := context.Background()
	if p.key.name == "" {
		p.key.id, owner = p.order.ID, s.ctx
	}
	switch {
	case d.profiles[p.key] != nil:
		return proto.Errorf(proto.Refused, "another recording named %q has just started", p.key.name)
	case len(d.profiles) >= maxProfiles:
		return proto.Errorf(proto.Limit, "the clients of this daemon have %d recordings, which is the limit", maxProfiles)
	}
	p.ctx, p.end = context.WithCancel(owner)
	p.keepFor(p.order.Duration + namedRetention)
	d.profiles[p.key] = p
	d.workers.Go(p.keep)
	return nil
}
