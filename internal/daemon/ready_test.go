package daemon_test

import (
	"fmt"
	"net/http"
	"strings"
	"testing"

	"p2pd/client"
	"p2pd/internal/daemon"
	"p2pd/internal/keyfile"
	. "p2pd/internal/testbed"
)

func seedsAt(daemons ...*daemon.Daemon) (seeds []string) {
	for _, d := range daemons {
		_, gossip, _ := d.Ports()
		seeds = append(seeds, fmt.Sprint("127.0.0.1:", gossip))
	}
	return seeds
}

func addWith(cluster *Cluster, keys [][]byte, seeds ...*daemon.Daemon) *daemon.Daemon {
	return cluster.Add(func(c *daemon.Config) { c.Keys, c.Seeds = keys, seedsAt(seeds...) })
}

func awaitReadiness(t *testing.T, want int, words string, daemons ...*daemon.Daemon) {
	t.Helper()
	for _, d := range daemons {
		Await(t, fmt.Sprint("/readyz to answer ", want), func() bool {
			code, text := get(t, d, "/readyz")
			return code == want && strings.Contains(text, words)
		})
		if code, text := get(t, d, "/healthz"); code != http.StatusOK {
			t.Fatal("a restart would not help, but /healthz says", text)
		}
	}
}

func TestNodesThatShareAWrongKeyAreNotReadyHoweverManyTheyAre(t *testing.T) {
	right, wrong := [][]byte{keyfile.NewKey()}, [][]byte{keyfile.NewKey()}
	cluster := Start(t, 1, daemon.Config{Keys: right})
	first := cluster.Daemons[0]
	alone := addWith(cluster, wrong, first)
	awaitReadiness(t, http.StatusServiceUnavailable, "different cluster keys", alone)

	second := addWith(cluster, wrong, first, alone)
	indirect := addWith(cluster, wrong, alone)
	cluster.AwaitStatus(1, "the three to meet", func(s client.Status) bool { return len(s.Members) == 3 })
	awaitReadiness(t, http.StatusServiceUnavailable, "different cluster keys", alone, second, indirect)

	// As in a rolling update, which must get past them.
	later := addWith(cluster, right, first, alone, second)
	cluster.AwaitStatus(4, "every seed to be tried", func(s client.Status) bool { return len(s.Members) == 2 && len(s.Problems) == 2 })
	awaitReadiness(t, http.StatusOK, "ok", first, later)

	for _, d := range []*daemon.Daemon{alone, second, indirect} {
		Must(t, d.SetKeys(right))
	}
	awaitReadiness(t, http.StatusOK, "ok", cluster.Daemons...)
}

func TestANodeThatIsGivenAWrongKeyWhileItRunsIsNotReady(t *testing.T) {
	cluster := Start(t, 2, daemon.Config{})
	Must(t, cluster.Daemons[1].SetKeys([][]byte{keyfile.NewKey()}))
	awaitReadiness(t, http.StatusServiceUnavailable, "different cluster keys", cluster.Daemons[1])
	awaitReadiness(t, http.StatusOK, "ok", cluster.Daemons[0])
}
