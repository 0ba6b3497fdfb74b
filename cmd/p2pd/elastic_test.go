package main

import (
	"fmt"
	"io"
	"net/http"
	"os"
	"strings"
	"testing"

	"p2pd/client"
	"p2pd/internal/daemon"
	"p2pd/internal/proto"
	. "p2pd/internal/testbed"
)

func scrape(t *testing.T, d *daemon.Daemon) string {
	_, _, port := d.Ports()
	request, err := http.NewRequestWithContext(Context(t), http.MethodGet, fmt.Sprintf("http://127.0.0.1:%d/metrics", port), nil)
	Must(t, err)
	request.Close = true
	response, err := http.DefaultClient.Do(request)
	Must(t, err)
	defer response.Body.Close()
	text, err := io.ReadAll(response.Body)
	Must(t, err)
	return string(text)
}

func TestStatusAndMetricsShowAnElasticJobAndWhyItWaits(t *testing.T) {
	cluster, ctx := Start(t, 3, daemon.Config{}), Context(t)
	t.Setenv("P2PD_SOCKET", cluster.Daemons[0].Socket())
	prints(t, []string{`"elastic": []`}, "status", "--json")

	var members []*client.Elastic
	stepped := make(chan error)
	for node := range 2 {
		member, err := cluster.Connect(node).Elastic(ctx, "job\x1b", client.ElasticOptions{Create: node == 0, MinSize: 2, Step: 6})
		Must(t, err)
		members = append(members, member)
		go func() {
			_, err := member.Regroup(ctx)
			if err == nil {
				_, err = member.Commit(ctx, true)
			}
			stepped <- err
		}()
	}
	Must(t, <-stepped)
	Must(t, <-stepped)
	pid := fmt.Sprint(os.Getpid())
	prints(t, []string{`Elastic job job\x1b`, "running at step 7, 2 members (min_size 2)", "id " + members[0].ID(), "1     n1    " + pid}, "status")

	Must(t, members[1].Close())
	cluster.AwaitStatus(0, "the job to wait", func(s client.Status) bool { return s.Elastic[0].State == "waiting" })
	prints(t, []string{`elastic job "job\x1b" waits: `, "1 departure", "departed (left): pid " + pid + " on node n1"}, "status")
	prints(t, []string{`elastic job "job\x1b" waits: `, "0     n0    " + pid}, "status", "--socket", cluster.Daemons[2].Socket())
	prints(t, []string{`"state": "waiting"`, `"step": 7`, `"cause": "left"`, `"rivals": []`, `"grace_seconds": 10`}, "status", "--json")

	text, labels := scrape(t, cluster.Daemons[0]), fmt.Sprintf(`{id=%q,name="job%c"`, members[0].ID(), 0x1b)
	for _, want := range []string{
		"steps_total" + labels + "} 7", "members" + labels + "} 1", "min_size" + labels + "} 2", "departures_total" + labels + "} 1",
		"state" + labels + `,state="waiting"} 1`, "state" + labels + `,state="running"} 0`,
	} {
		if !strings.Contains(text, "p2pd_elastic_"+want+"\n") {
			t.Errorf("the metrics lack %q", want)
		}
	}
}

func TestTopShowsAJobsRowAndNamesItsRival(t *testing.T) {
	job := client.ElasticStatus{
		Node: "near", Name: "job\x1b", ID: "00a1", State: "running", Step: 41, FailedSteps: 3,
		Members: make([]client.ElasticMember, 2), Rivals: []proto.ElasticRival{{ID: "00b2", Node: "far"}},
	}
	view := topView{status: client.Status{Elastic: []client.ElasticStatus{job}}}
	var screen strings.Builder
	view.print(&screen, 100)

	words := strings.Join(strings.Fields(screen.String()), " ")
	for _, want := range []string{
		`Elastic jobs JOB STATE STEP MEMBERS FAILED STEPS job\x1b running 41 2 3`,
		`Problems two elastic jobs are named "job\x1b", and will never merge: 00a1 on node "near", and 00b2 on node "far"`,
	} {
		if !strings.Contains(words, want) {
			t.Errorf("%q is not in:\n%s", want, &screen)
		}
	}
}
