package client_test

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"

	"p2pd/client"
	"p2pd/internal/daemon"
	. "p2pd/internal/testbed"
)

func awaitCluster(t *testing.T, d *client.Daemon, what string, ok func(*client.ClusterStatus) bool) (cluster *client.ClusterStatus) {
	t.Helper()
	Await(t, what, func() bool {
		time.Sleep(50 * time.Millisecond)
		status, err := d.Status(Context(t), "")
		Must(t, err)
		cluster = status.Cluster
		return ok(cluster)
	})
	return cluster
}

func TestALabelOutlivesItsDaemonAndAFrozenNodeIsNamed(t *testing.T) {
	t.Parallel()
	cluster, ctx := Start(t, 3, daemon.Config{}), Context(t)
	kill := cluster.Spawn(1)
	var pair [2]*client.Group
	var joining errgroup.Group
	for rank, description := range []string{"", "mesh_tp"} {
		d := cluster.Connect(rank)
		joining.Go(func() (err error) {
			pair[rank], err = d.Group(ctx, "job", rank, 2, client.WithLabel(client.Label{Description: description}))
			return err
		})
	}
	Must(t, joining.Wait())
	pair[0].Irecv(ctx, 1, 0)
	kill()
	cluster.Spawn(1)

	bystander := cluster.Connect(2)
	awaitCluster(t, bystander, "the description", func(c *client.ClusterStatus) bool {
		return len(c.Groups) == 1 && c.Groups[0].Description == "mesh_tp" && c.Groups[0].State == "held up"
	})

	defer cluster.Freeze(1)()
	seen := awaitCluster(t, bystander, "the silence", func(c *client.ClusterStatus) bool { return len(c.Silent) > 0 })
	holder := seen.Groups[0].HeldUpBy[0]
	if seen.Answered != 2 || seen.Silent[0].Node != "n1" || holder.Node != "n1" || holder.State != "unreachable" {
		t.Errorf("%+v", seen)
	}
}

func TestAStatusOfMoreGroupsThanFitKeepsTheOneThatIsStuck(t *testing.T) {
	t.Parallel()
	const groups = 700
	cluster, ctx := Start(t, 1, daemon.Config{}), Context(t)
	cluster.Group("stuck", 0, 0)[0].Irecv(ctx, 1, 0)
	d := cluster.Connect(0)
	for i := range groups {
		// JSON takes six bytes for each of these characters, so all the names together exceed one answer.
		_, err := d.Group(ctx, fmt.Sprint(strings.Repeat("\x01", 1000), i), 0, 1)
		Must(t, err)
	}

	seen := awaitCluster(t, d, "the wait", func(c *client.ClusterStatus) bool { return c.Groups[0].State == "held up" })
	if seen.Groups[0].Name != "stuck" || len(seen.Groups)+seen.UnlistedGroups != groups+1 {
		t.Errorf("%d groups and %d more, and the first is %q", len(seen.Groups), seen.UnlistedGroups, seen.Groups[0].Name)
	}
	local, err := d.LocalStatus(ctx)
	Must(t, err)
	if local.UnlistedRanks == 0 || len(local.Groups)+local.UnlistedRanks != groups+2 || local.Groups[len(local.Groups)-1].Name != "stuck" {
		t.Errorf("%d ranks and %d more", len(local.Groups), local.UnlistedRanks)
	}
}
