package main

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/spf13/cobra"

	"p2pd/client"
	"p2pd/internal/observe/diagnose"
)

// clusterInterval is the least time between two looks at the whole cluster. Each view asks only this node's daemon.
const clusterInterval = 3 * time.Second

func topCommand() *cobra.Command {
	var interval time.Duration
	cmd := &cobra.Command{Use: "top", Short: "Show the status live, with the speed to and from each peer", Args: takes(0, 0)}
	group := cmd.Flags().String("group", "", "show every rank of the groups with this `name` or description")
	local := cmd.Flags().Bool("local", false, "show only this node, and do not ask the others for their groups")
	perLink := cmd.Flags().Bool("per-link", false, "show a row for each link, not one for each peer (the key l switches)")
	frames := cmd.Flags().Uint("frames", 0, "`number` of views after which to end (default: until q, or one if the output is no terminal)")
	cmd.Flags().Var(parsed(&interval, parseDuration, "1s"), "interval", "`time` between views")
	return inspecting(cmd, func(cmd *cobra.Command, all daemons, _ []string) error {
		scope, err := newScope(*group, *local)
		if err != nil {
			return err
		}
		d, status, err := all.choose(cmd.Context(), scope)
		if err != nil {
			return err
		}
		screen, ctx, err := openScreen(cmd)
		if err != nil {
			return err
		}
		defer screen.close()
		if !screen.live {
			*frames = cmp.Or(*frames, 1)
		}

		view := &topView{daemon: d, group: *group, perLink: *perLink}
		if status.Cluster != nil {
			view.ofCluster.Store(&status)
			defer view.watchCluster(ctx, max(interval, clusterInterval))()
		}
		view.take(status, time.Now())
		return view.run(ctx, screen, interval, *frames)
	})
}

type topView struct {
	daemon  found
	group   string
	perLink bool

	status          client.Status
	at              time.Time
	links           linkMeter
	connectionRates map[connectionID]float64
	// ofCluster is the last status that had the cluster, if there is any. A goroutine of its own renews it.
	ofCluster atomic.Pointer[client.Status]
}

// run shows so many views, or if that is 0, goes on until ctx ends.
func (v *topView) run(ctx context.Context, screen *screen, interval time.Duration, frames uint) error {
	ticks := time.Tick(interval)
	for shown := uint(0); shown < frames || frames == 0; {
		if screen.live {
			screen.show(v.print, v.keys())
		}
		select {
		case <-ctx.Done():
			return nil
		case <-screen.resized:
			continue
		case key := <-screen.keys:
			if key == 'l' || key == 'L' {
				v.perLink = !v.perLink
			}
			continue
		case <-ticks:
		}

		asked := time.Now()
		status, err := v.daemon.look(ctx, statusScope{group: v.group, local: v.group == ""})
		if ctx.Err() != nil {
			return nil //nolint:nilerr // The user has quit.
		}
		if err != nil {
			return err
		}
		v.take(status, asked)
		if !screen.live {
			screen.show(v.print, "")
		}
		shown++
	}
	return nil
}

func (v *topView) keys() string {
	if v.perLink {
		return "l sums links by peer, q quits"
	}
	return "l shows each link, q quits"
}

// watchCluster asks beside the views, so that a silent node never stalls the screen.
func (v *topView) watchCluster(ctx context.Context, interval time.Duration) (stop func()) {
	ctx, cancel := context.WithCancel(ctx)
	var watching sync.WaitGroup
	watching.Go(func() {
		for {
			select {
			case <-ctx.Done():
				return
			case <-time.After(interval):
			}
			// If the daemon has gone, the next view finds that out too, and says so.
			status, err := v.daemon.look(ctx, statusScope{})
			if err == nil {
				v.ofCluster.Store(&status)
			}
		}
	})
	return func() {
		cancel()
		watching.Wait()
	}
}

func (v *topView) take(status client.Status, at time.Time) {
	var elapsed time.Duration
	if !v.at.IsZero() {
		elapsed = at.Sub(v.at)
	}
	v.links.take(status.Links, elapsed)
	v.connectionRates = connectionRates(v.status.Connections, status.Connections, elapsed)

	if wide := v.ofCluster.Load(); wide != nil {
		status.Cluster = wide.Cluster
		status.Holdups = diagnose.MostTelling(slices.Concat(status.Holdups, wide.Holdups))
	}
	v.status, v.at = status, at
}

// connectionRates gives none for a connection that is new, since its bytes may be from any time.
func connectionRates(before, after []client.ConnectionStatus, elapsed time.Duration) map[connectionID]float64 {
	moved := map[connectionID]int64{}
	for _, c := range before {
		moved[connectionID{c.Name, c.Direction}] = c.Bytes
	}
	rates := map[connectionID]float64{}
	for _, c := range after {
		id := connectionID{c.Name, c.Direction}
		if earlier, known := moved[id]; known {
			rates[id] = float64(max(0, c.Bytes-earlier)) / elapsed.Seconds()
		}
	}
	return rates
}

func (v *topView) print(out io.Writer, width int) {
	s, total := v.status, v.links.total()
	members := count(len(s.Members), "member")
	if len(s.Lost) > 0 {
		var names []string
		for _, m := range s.Lost {
			names = append(names, m.Name)
		}
		members += "; lost: " + strings.Join(names, ", ")
	}
	fmt.Fprintf(out, "%s\n%s  sending %s, receiving %s  %s\n", v.daemon.title(s), v.at.Format(time.TimeOnly), speedText(total.out), speedText(total.in), printable(members))
	printProblems(out, s)
	if s.Cluster != nil {
		printClusterGroups(out, s.Cluster, maxGroupsInTop)
	}
	if v.group == "" {
		printSection(out, "Elastic jobs", jobRows(allJobs(s)))
		printLocalTable(out, s.Groups)
	}
	for _, d := range s.Diagnoses {
		if v.group != "" {
			printSection(out, "Group "+groupHeading(d), rankRows(d))
		}
	}
	printFetches(out, allFetches(s))
	printConnections(out, s, v.connectionRates)
	printSection(out, "Relayed for others", relayRows(s.Relay))
	if v.perLink {
		printSection(out, "Links", v.links.linkRows(width))
	} else {
		printSection(out, "Links, summed by peer", v.links.peerRows(width))
	}
}
