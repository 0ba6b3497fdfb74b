package main

import (
	"cmp"
	"fmt"
	"io"
	"math"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"p2pd/client"
)

const (
	// The bars take what the other columns leave, within these bounds.
	narrowestBar, widestBar = 8, 40
	// Their scale follows the fastest link, and falls slowly, so that a link that slows down is seen to. It is never below leastScale.
	scaleMemory, leastScale = 0.95, 1e6 / 8
)

func topCommand() *cobra.Command {
	var interval time.Duration
	cmd := &cobra.Command{Use: "top", Short: "Show the status live, with the speed of each link", Args: takes(0, 0)}
	group := cmd.Flags().String("group", "", "show every rank of the group with this `name`")
	frames := cmd.Flags().Uint("frames", 0, "`number` of views after which to end (default: until q, or one if the output is no terminal)")
	cmd.Flags().Var(parsed(&interval, parseDuration, "1s"), "interval", "`time` between views")
	return inspecting(cmd, func(cmd *cobra.Command, all daemons, _ []string) error {
		d, status, err := all.choose(cmd.Context(), *group)
		if err != nil {
			return err
		}
		screen, ctx, err := openScreen(cmd)
		if err != nil {
			return err
		}
		defer screen.close()
		view, ticks := topView{daemon: d, group: *group}, time.NewTicker(interval)
		defer ticks.Stop()
		view.take(status, time.Now())
		if !screen.live {
			*frames = cmp.Or(*frames, 1)
		}
		for shown := uint(0); shown < *frames || *frames == 0; {
			if screen.live {
				screen.show(view.print)
			}
			select {
			case <-ctx.Done():
				return nil
			case <-screen.resized:
				continue
			case <-ticks.C:
			}
			asked := time.Now()
			if status, err = d.look(ctx, *group); err != nil && ctx.Err() == nil {
				return err
			}
			if view.take(status, asked); !screen.live && err == nil {
				screen.show(view.print)
			}
			shown++
		}
		return nil
	})
}

type linkID struct {
	peer, remote string
	tag          int
}

type topView struct {
	daemon found
	group  string

	status client.Status
	at     time.Time
	moved  map[linkID]int64
	rates  map[linkID]float64 // bytes a second
	scale  float64

	connectionRates map[connectionID]float64
}

func idOf(l client.LinkStatus) linkID { return linkID{l.Peer, l.Remote, l.Tag} }

func (v *topView) take(status client.Status, at time.Time) {
	before := v.moved
	v.moved, v.rates, v.scale = map[linkID]int64{}, map[linkID]float64{}, max(v.scale*scaleMemory, leastScale)
	for _, l := range status.Links {
		id := idOf(l)
		if v.moved[id] = l.SentBytes + l.ReceivedBytes; before != nil {
			v.rates[id] = float64(max(0, v.moved[id]-before[id])) / at.Sub(v.at).Seconds()
			v.scale = max(v.scale, v.rates[id])
		}
	}
	v.connectionRates = connectionRates(v.status.Connections, status.Connections, at.Sub(v.at))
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
	s, total := v.status, map[string]float64{}
	for _, l := range s.Links {
		total[l.Role] += v.rates[idOf(l)]
	}
	members := count(len(s.Members), "member")
	if len(s.Lost) > 0 {
		var names []string
		for _, m := range s.Lost {
			names = append(names, m.Name)
		}
		members += "; lost: " + strings.Join(names, ", ")
	}
	fmt.Fprintf(out, "%s\n%s  out %s, in %s  %s\n", v.daemon.title(s), v.at.Format(time.TimeOnly), speedText(total["out"]), speedText(total["in"]), printable(members))
	printProblems(out, s)
	if v.group == "" {
		printSection(out, "Elastic jobs", jobRows(s.Elastic))
		printSection(out, "Ranks on this node", localRows(s.Groups))
	}
	for _, d := range s.Diagnoses {
		if v.group != "" {
			printSection(out, "Group "+printable(d.Name), rankRows(d))
		}
	}
	printFetches(out, s.Fetches)
	printConnections(out, s, v.connectionRates)
	printSection(out, "Relayed for others", relayRows(s.Relay))
	printSection(out, "Links", v.linkRows(width))
}

func localRows(groups []client.GroupStatus) (rows [][]string) {
	for _, g := range groups {
		last := g.Last.String()
		if !g.Formed {
			last = "joining"
		}
		rows = append(rows, []string{g.Name, strconv.Itoa(g.Rank), strconv.Itoa(g.Queued), last})
	}
	return withHeader(rows, "GROUP", "RANK", "QUEUE", "LAST OPERATION")
}

// linkRows lists data links first, since a small screen loses the last rows.
func (v *topView) linkRows(width int) (rows [][]string) {
	order := map[string]int{"out": 0, "in": 1, "control": 2}
	links := slices.SortedStableFunc(slices.Values(v.status.Links), func(a, b client.LinkStatus) int { return order[a.Role] - order[b.Role] })
	for _, l := range links {
		role := l.Role
		if l.State != "up" {
			role += " " + l.State
		}
		rows = append(rows, []string{
			l.Peer, strconv.Itoa(l.Tag), role, carrierText(l) + " " + l.Interface, fmt.Sprintf("%6s", secondsText(l.RTTSeconds)),
			strconv.FormatInt(l.Retransmits, 10), strconv.Itoa(l.Queued), fmt.Sprintf("%11s", speedText(v.rates[idOf(l)])),
		})
	}
	rows = withHeader(rows, "PEER", "TAG", "ROLE", "PATH", "   RTT", "RETR", "QUEUE", "       RATE")
	bar := min(max(width-tableWidth(rows)-2, narrowestBar), widestBar)
	for i, l := range links {
		filled := int(math.Round(float64(bar) * v.rates[idOf(l)] / v.scale))
		rows[i+1][len(rows[i+1])-1] += " " + strings.Repeat("█", filled) + strings.Repeat("·", bar-filled)
	}
	return rows
}
