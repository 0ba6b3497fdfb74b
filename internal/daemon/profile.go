package daemon

// This is the side of profiling that a client talks to. It gives the orders that recording.go obeys, on any nodes,
// and export.go brings the results back.

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"p2pd/internal/abridge"
	"p2pd/internal/awake"
	"p2pd/internal/observe/profile"
	"p2pd/internal/proto"
	"p2pd/internal/trace"
)

const (
	minBuffer, defaultBuffer = 64 << 10, 16 << 20
	maxProfiles              = 64
	maxProfileName           = 128

	// Nobody may be left to end a named recording. So it stops by itself, and goes once it has been unused for a while after that.
	namedDuration, namedRetention = 10 * time.Minute, time.Hour
	maxDuration                   = 365 * 24 * time.Hour

	// A lease is as long as a peer may be out of reach.
	renewalsPerLease = 5
)

// profileKey names a recording: a user's by its name, and a connection's by its id.
type profileKey struct {
	user    int
	name    string
	session *session
	id      uint64
}

// profiling is a recording on some nodes.
type profiling struct {
	daemon *Daemon
	key    profileKey
	order  order // the one that started it
	ctx    context.Context
	end    context.CancelFunc

	// mu makes its actions take turns, and guards the nodes. It is taken before Daemon.mu.
	mu    sync.Mutex
	nodes []*profiled
	due   time.Time // when a named one goes; guarded by Daemon.mu
}

type profiled struct {
	name    string
	absent  error // why it is not asked at all; it changes under both locks
	reading profile.Reading
	// drained and drainedAt are from the last export that is to be released.
	drained   *trace.Cut
	drainedAt profile.Reading
}

// profile needs d.mu.
func (s *session) profile(f proto.Profile) {
	s.inquire(f.Op, func(ctx context.Context) (any, error) {
		var request proto.ProfileRequest
		if err := json.Unmarshal([]byte(f.Request), &request); err != nil {
			return nil, proto.Errorf(proto.Invalid, "the request is malformed: %v", err)
		}
		switch request.Action {
		case proto.ProfileStart:
			return s.startProfile(ctx, request)
		case proto.ProfileNext:
			return s.nextPage(ctx, request.ID)
		case proto.ProfileAbandon:
			s.findExport(request.ID).abandon()
			return proto.ProfileResult{}, nil
		}
		p, nodes, err := s.findProfile(request)
		if err != nil {
			return nil, err
		}
		switch request.Action {
		case proto.ProfileExport:
			return s.export(ctx, p, nodes, request)
		case proto.ProfilePause, proto.ProfileResume, proto.ProfileStop, proto.ProfileStatus, proto.ProfileDiscard, proto.ProfileRelease:
			return p.act(ctx, nodes, request.Action)
		}
		return nil, proto.Errorf(proto.Invalid, "there is no action %.64q", request.Action)
	})
}

func (s *session) profileKey(name string, id uint64) profileKey {
	if name != "" {
		return profileKey{user: s.user, name: name}
	}
	return profileKey{session: s, id: id}
}

func (s *session) findProfile(request proto.ProfileRequest) (*profiling, []*profiled, error) {
	d := s.daemon
	d.mu.Lock()
	defer d.unlock()
	p := d.profiles[s.profileKey(request.Name, request.ID)]
	switch {
	case p == nil && request.Name != "":
		return nil, nil, proto.Errorf(proto.Invalid, "you have no recording named %.128q that was started through node %q", request.Name, d.config.Name)
	case p == nil:
		return nil, nil, proto.Errorf(proto.Invalid, "the recording has been discarded")
	}
	p.keepFor(namedRetention)
	for _, name := range request.Nodes {
		if !slices.ContainsFunc(p.nodes, func(n *profiled) bool { return n.name == name }) {
			return nil, nil, proto.Errorf(proto.Invalid, "the recording was not started on node %.128q", name)
		}
	}
	unnamed := func(n *profiled) bool { return len(request.Nodes) > 0 && !slices.Contains(request.Nodes, n.name) }
	return p, slices.DeleteFunc(slices.Clone(p.nodes), unnamed), nil
}

func (p *profiling) keepFor(duration time.Duration) {
	if due := awake.Now().Add(duration); due.After(p.due) {
		p.due = due
	}
}

// act gives an order to some of the nodes, and fails only if none obeys.
func (p *profiling) act(ctx context.Context, nodes []*profiled, action string) (proto.ProfileResult, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	result := proto.ProfileResult{ID: p.order.ID, Nodes: make([]proto.RecordingStatus, len(nodes))}
	inParallel(len(nodes), maxAskedAtOnce, func(i int) {
		n, o := nodes[i], order{Action: action, ID: p.order.ID}
		if action == proto.ProfileStart {
			o = p.order
		}
		if action == proto.ProfileRelease && n.drained != nil {
			o.Released, n.reading, n.drained = n.drained, n.drainedAt, nil
		}
		answer, _, err := p.tell(ctx, n, o)
		if err == nil && action == proto.ProfileStart {
			n.reading, _ = p.daemon.readClock(ctx, n.name) // the reading at the export will do alone
		}
		if action == proto.ProfileStart && errors.As(err, new(declined)) {
			p.daemon.mu.Lock()
			n.absent = err
			p.daemon.unlock()
		}
		result.Nodes[i] = statusOf(n, answer, err)
	})
	switch {
	case action == proto.ProfileDiscard && len(nodes) == len(p.nodes):
		p.forget()
		return result, nil
	case action == proto.ProfileResume && !slices.ContainsFunc(result.Nodes, func(n proto.RecordingStatus) bool { return n.State != proto.Stopped }):
		return result, proto.Errorf(proto.Invalid, "the recording has stopped for good: start another")
	}
	return result, noneObeyed(result.Nodes)
}

func (p *profiling) tell(ctx context.Context, n *profiled, o order) (answer obeyed, bulk []byte, err error) {
	if err = n.absent; err == nil {
		bulk, err = p.daemon.ask(ctx, queryTimeout, n.name, topicRecording, o, &answer)
	}
	return answer, bulk, err
}

func statusOf(n *profiled, answer obeyed, err error) proto.RecordingStatus {
	if err != nil {
		return proto.RecordingStatus{Node: n.name, State: proto.Missing, Error: err.Error()}
	}
	answer.Status.Owner = ""
	return answer.Status
}

func noneObeyed(nodes []proto.RecordingStatus) error {
	var causes []string
	for _, n := range nodes {
		if n.Error == "" {
			return nil
		}
		causes = append(causes, fmt.Sprintf("node %q: %s", n.Node, n.Error))
	}
	return proto.Errorf(proto.PeerLost, "%s", abridge.List(causes, maxNamed))
}

func (p *profiling) forget() {
	d := p.daemon
	d.mu.Lock()
	defer d.unlock()
	if p.end(); d.profiles[p.key] == p {
		delete(d.profiles, p.key)
	}
}

// keep renews the leases until the recording's owner has gone, and then discards it everywhere.
func (p *profiling) keep() {
	d := p.daemon
	renewals := time.NewTicker(p.order.Lease / renewalsPerLease)
	defer renewals.Stop()
	for action := proto.ProfileStatus; action == proto.ProfileStatus; {
		select {
		case <-renewals.C:
		case <-p.ctx.Done():
		case <-d.stopping:
		}
		d.mu.Lock()
		if p.ctx.Err() != nil || d.stopped() || p.key.name != "" && awake.Now().After(p.due) {
			action = proto.ProfileDiscard
		}
		body, _ := json.Marshal(order{Action: action, ID: p.order.ID}) // it cannot fail
		for _, n := range p.nodes {
			if n.absent == nil {
				d.tellQuery(n.name, query{topic: topicRecording, body: body})
			}
		}
		d.unlock()
	}
	p.forget()
}
