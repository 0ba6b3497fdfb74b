package client

import (
	"context"

	"p2pd/internal/proto"
)

// The result of Doctor. docs/doctor.md lists the fields.
type (
	// DoctorResult is what a daemon found when it checked its host and its peers.
	DoctorResult = proto.DoctorResult
	// Finding is the result of one check. Its Level is "ok", "warn" or "fail", and the last two come with a Remedy.
	Finding = proto.Finding
)

// Doctor has the daemon check its host, and probe its members, lost nodes and seeds, for at most about 20 seconds.
// It fails with [ErrLimit] while another client's check is running.
func (d *Daemon) Doctor(ctx context.Context) (DoctorResult, error) {
	var result DoctorResult
	err := d.ask(ctx, "doctor", &result, func(op uint64) frame { return proto.Doctor{Op: op} })
	return result, err
}
