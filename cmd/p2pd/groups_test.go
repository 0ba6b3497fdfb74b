package main

import (
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"

	"p2pd/client"
	"p2pd/internal/daemon"
	"p2pd/internal/proto"
	. "p2pd/internal/testbed"
)

// formWith gives each client its rank, and its label.
func formWith(t *testing.T, name string, clients []*client.Daemon, labels ...client.Label) []*client.Group {
	groups := make([]*client.Group, len(clients))
	var joining errgroup.Group
	for rank, d := range clients {
		joining.Go(func() (err error) {
			groups[rank], err = d.Group(Context(t), name, rank, len(clients), client.WithToken("hush"), client.WithLabel(labels[rank]))
			return err
		})
	}
	Must(t, joining.Wait())
	return groups
}

// awaitWords runs a command until it prints all that is wanted, however that is spaced.
func awaitWords(t *testing.T, want []string, args ...string) (words string) {
	t.Helper()
	defer func() {
		if t.Failed() {
			t.Log(words)
		}
	}()
	Await(t, fmt.Sprintf("%q", want), func() bool {
		time.Sleep(100 * time.Millisecond)
		out, err := p2pd(t, args...)
		Must(t, err)
		words = strings.Join(strings.Fields(out), " ")
		return !slices.ContainsFunc(want, func(text string) bool { return !strings.Contains(words, text) })
	})
	return words
}

func TestAnyNodeSaysWhoHoldsEachGroupUp(t *testing.T) {
	cluster, ctx := Start(t, 4, daemon.Config{}), Context(t)
	a, b, c := cluster.Connect(0), cluster.Connect(1), cluster.Connect(2)
	pid := fmt.Sprintf("(pid %d)", os.Getpid())
	socketOf := func(node int) string { return "--socket=" + cluster.Daemons[node].Socket() }

	mesh := client.Label{Description: "mesh\x1b[2J\u009b"}
	formWith(t, "a quiet one", []*client.Daemon{a, b}, client.Label{}, client.Label{})
	formWith(t, "stuck", []*client.Daemon{cluster.Connect(0), cluster.Connect(1)}, mesh, mesh)[0].Irecv(ctx, 1, 0)
	joining := cluster.Connect(0)
	go func() { _, _ = joining.Group(ctx, "short", 1, 3) }() // It ends with its connection.

	// Worker 0 waits for the server, which has a receive posted for every worker but needs only worker 1's.
	for worker, d := range []*client.Daemon{a, b, cluster.Connect(1)} {
		label := client.Label{Description: "store", Family: "kv", Roles: []string{fmt.Sprint("worker ", worker), "server 0"}}
		server := label
		server.Standby = worker != 1
		pair := formWith(t, fmt.Sprint("kv/", worker), []*client.Daemon{d, c}, label, server)
		pair[1].Irecv(ctx, 0, 0)
		if worker == 0 {
			pair[0].Irecv(ctx, 1, 0)
		}
	}

	want := []string{
		`in group "stuck" (mesh\x1b[2J\u009b), rank 0 waits for rank 1; rank 1 ` + pid + ` on node "n1" has not begun`,
		`stuck mesh\x1b[2J\u009b 2 n0 n1 held up`, "by rank 1 " + pid + " on n1",
		"lacks rank 0 and rank 2 a quiet one - 2 n0 n1 idle",
		"kv store 4 n0 n1 n2 held up", "by worker 1 " + pid + " on n1 ",
	}
	for _, node := range []int{3, 1} { // one with no rank, and the straggler's own
		words := awaitWords(t, want, "status", socketOf(node))
		if strings.Contains(words, "circle") || strings.Contains(words, "n1 and") {
			t.Errorf("a receive that was posted ahead is blamed: %s", words)
		}
	}
	awaitWords(t, want, "top", "--interval=1ms", socketOf(3))
	awaitWords(t, []string{"kv, server 0 in 3 groups " + pid + ": 3 operations in flight in kv/1:"}, "status", "--local", socketOf(2))
	awaitWords(t, []string{"worker 0 waits for server 0", "there, server 0 waits for worker 1"}, "status", "--group=kv", socketOf(3))
	awaitWords(t, []string{"group stuck", "idle (cause)"}, "status", "--group", mesh.Description, socketOf(3))

	out, err := p2pd(t, "status", "--json", socketOf(3))
	Must(t, err)
	var status client.Status
	Must(t, json.Unmarshal([]byte(out), &status))
	if first := status.Cluster.Groups[0]; first.Description != mesh.Description || first.HeldUpBy[0].PID != os.Getpid() {
		t.Errorf("%+v", first)
	}
	if strings.ContainsAny(out, "\x1b\u009b") || strings.Contains(out, "hush") {
		t.Errorf("a control character or a token is in %q", out)
	}
}

func TestALargeClusterInTroubleFitsAFewScreens(t *testing.T) {
	cluster := &client.ClusterStatus{UnlistedGroups: 1000}
	for i := range 256 {
		name := fmt.Sprint(strings.Repeat("long ", 100), i)
		cluster.Groups = append(cluster.Groups, client.ClusterGroup{Name: name, State: proto.GroupHeldUp, WaitingSeconds: 9, Cause: "why", NodeCount: 40})
		cluster.Silent = append(cluster.Silent, proto.SilentNode{Node: fmt.Sprint("n", i), Cause: "it is down"})
	}
	var out strings.Builder
	printStatus(&out, found{}, client.Status{Cluster: cluster})

	Fails(t, errors.New(out.String()), nil, `node "n0" did not answer`, "248 more nodes", "248 more groups", "about 1224 more", "…", "long 31 ", "40 nodes")
	if lines := strings.Count(out.String(), "\n"); lines > 60 {
		t.Errorf("%d lines", lines)
	}
}

func TestALocalStatusAsksNobody(t *testing.T) {
	cluster := Start(t, 2, daemon.Config{})
	t.Setenv("P2PD_SOCKET", cluster.Daemons[0].Socket())
	prints(t, []string{"node n0"}, "top", "--local", "--frames=3", "--interval=1ms")
	prints(t, []string{`"cluster": null`, `"links": []`}, "status", "--local", "--json")
	_, err := p2pd(t, "status", "--local", "--group=job")
	Fails(t, err, nil, "does not go with --local")
}

func TestTopSumsLinksByPeerUnlessAsked(t *testing.T) {
	statusAfter := func(seconds int64) (s client.Status) {
		for tag, role := range []string{"control", "out", "out", "in"} {
			l := client.LinkStatus{Peer: "b", Tag: tag, Role: role, Transport: "tcp", Interface: "eth0", State: "up", RTTSeconds: 0.001, Queued: tag}
			if role == "in" {
				l.ReceivedBytes = seconds * 1e6
			} else {
				l.SentBytes = seconds * 2e6
			}
			s.Links = append(s.Links, l)
		}
		return s
	}
	var view topView
	view.take(statusAfter(5), time.Unix(5, 0))
	view.take(statusAfter(7), time.Unix(7, 0))

	for perLink, want := range map[bool]string{false: "b tcp eth0 3 1ms 6 48 Mbit/s 8 Mbit/s █", true: "b 2 out tcp eth0 1ms 0 2 16 Mbit/s █"} {
		var screen strings.Builder
		view.perLink = perLink
		view.print(&screen, 100)
		words := strings.Join(strings.Fields(screen.String()), " ")
		if !strings.Contains(words, want) || !strings.Contains(words, "sending 48 Mbit/s, receiving 8 Mbit/s") {
			t.Errorf("%q is not in:\n%s", want, &screen)
		}
	}
}

func TestAnElasticJobsLaggardIsNamed(t *testing.T) {
	for states, want := range map[[2]string]string{
		{"committing", "in step"}:          "the others are waiting for rank 1 (pid 7) on b to commit",
		{"regrouping", "between steps"}:    "the others are waiting for rank 1 (pid 7) on b to regroup",
		{"in step", "in step"}:             "",
		{"between steps", "between steps"}: "",
	} {
		job := client.ElasticStatus{Members: []client.ElasticMember{{State: states[0]}, {Rank: 1, Node: "b", PID: 7, State: states[1]}}}
		if got := laggardsText(job); got != want {
			t.Errorf("%v: %q", states, got)
		}
	}
}
