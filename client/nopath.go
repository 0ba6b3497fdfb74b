package client

import (
	"context"
	"slices"
	"time"

	"p2pd/internal/awake"
	"p2pd/internal/proto"
)

// awaitPath fails if the daemon, which has just been trying to reach the node, finds no path to it. A group would find that
// out too, but only once the other end has come. A node that merely does not answer is left to the group's timeout.
func (d *Daemon) awaitPath(ctx context.Context, node string) error {
	for start := awake.Now(); ctx.Err() == nil && awake.Since(start) < nodeTimeout; {
		status, _ := d.LocalStatus(ctx) // The join that follows meets the same error.
		i := slices.IndexFunc(status.Peers, func(p PeerStatus) bool { return p.Name == node })
		switch {
		case i < 0:
			return nil
		case status.Peers[i].Path == proto.PathNone:
			return blame(proto.AtNode(node), &failure{ErrPeerLost, status.Peers[i].NoPath})
		case status.Peers[i].Path != proto.PathUnknown:
			return nil
		}
		time.Sleep(nodePoll)
	}
	return nil
}
