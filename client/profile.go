package client

import (
	"context"
	"encoding/json"
	"time"

	"p2pd/internal/proto"
)

// What profiling gives. docs/profiling.md lists the fields, by the names that their JSON has.
type (
	// RecordingStatus describes a recording on one node, or says why that cannot be reached.
	RecordingStatus = proto.RecordingStatus
	// Summary is the statistics of a recording.
	Summary = proto.Summary
)

// ProfileOptions says what [Daemon.StartProfile] records. The zero value records this node until the connection ends.
type ProfileOptions struct {
	// Nodes are those to record, unless All are.
	Nodes []string
	All   bool
	// Buffer is the most bytes that each node holds. The default is 16 MiB, or less with more than 4 nodes.
	Buffer int64
	// Duration stops it by itself.
	Duration time.Duration
	// OperationsOnly leaves out chunks and reductions, so that the buffer lasts far longer.
	OperationsOnly bool
	// Name makes it outlive the connection, for any client of the same user to find with [Daemon.Profile].
	// It then stops after 10 minutes unless it has a Duration, and goes an hour after that or after its last use.
	Name string
}

// Profile is a recording on some nodes. Its methods fail only if no node answers, and otherwise say how each one fares.
// Those that take nodes act on all of the recording's when they are given none.
type Profile struct {
	daemon *Daemon
	name   string
	id     uint64
}

// StartProfile starts a recording, which no other disturbs.
func (d *Daemon) StartProfile(ctx context.Context, options ProfileOptions) (*Profile, []RecordingStatus, error) {
	p := d.Profile(options.Name)
	result, err := p.ask(ctx, proto.ProfileRequest{
		Action: proto.ProfileStart, Nodes: options.Nodes, All: options.All,
		BufferBytes: options.Buffer, Seconds: options.Duration.Seconds(), OperationsOnly: options.OperationsOnly,
	})
	if err != nil {
		return nil, nil, err
	}
	p.id = result.ID
	return p, result.Nodes, nil
}

// Profile refers to the recording that this user started under a name, through the same daemon.
func (d *Daemon) Profile(name string) *Profile { return &Profile{daemon: d, name: name} }

// Pause records nothing new until Resume.
func (p *Profile) Pause(ctx context.Context, nodes ...string) ([]RecordingStatus, error) {
	return p.act(ctx, proto.ProfilePause, nodes)
}

// Resume undoes Pause.
func (p *Profile) Resume(ctx context.Context, nodes ...string) ([]RecordingStatus, error) {
	return p.act(ctx, proto.ProfileResume, nodes)
}

// Stop ends the recording for good, and keeps what it holds.
func (p *Profile) Stop(ctx context.Context, nodes ...string) ([]RecordingStatus, error) {
	return p.act(ctx, proto.ProfileStop, nodes)
}

// Discard ends the recording, and frees its memory on every node.
func (p *Profile) Discard(ctx context.Context) error {
	_, err := p.act(ctx, proto.ProfileDiscard, nil)
	return err
}

func (p *Profile) act(ctx context.Context, action string, nodes []string) ([]RecordingStatus, error) {
	result, err := p.ask(ctx, proto.ProfileRequest{Action: action, Nodes: nodes})
	return result.Nodes, err
}

func (p *Profile) ask(ctx context.Context, request proto.ProfileRequest) (result proto.ProfileResult, err error) {
	if request.ID == 0 {
		request.Name, request.ID = p.name, p.id
	}
	encoded, err := json.Marshal(request)
	if err == nil && len(encoded) > proto.MaxMeta {
		err = &failure{ErrInvalid, "the names are far too long"}
	}
	if err == nil {
		err = p.daemon.ask(ctx, "profile", &result, func(op uint64) frame { return proto.Profile{Op: op, Request: string(encoded)} })
	}
	return result, err
}
