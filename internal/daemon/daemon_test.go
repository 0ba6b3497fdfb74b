package daemon_test

import (
	"bytes"
	"fmt"
	"io"
	"net/http"
	"strings"
	"testing"
	"time"

	"github.com/prometheus/client_golang/prometheus/testutil/promlint"

	"p2pd/client"
	"p2pd/internal/daemon"
	"p2pd/internal/keyfile"
	. "p2pd/internal/testbed"
)

func get(t *testing.T, d *daemon.Daemon, path string) (int, string) {
	_, _, port := d.Ports()
	request, err := http.NewRequestWithContext(Context(t), http.MethodGet, fmt.Sprint("http://127.0.0.1:", port, path), nil)
	Must(t, err)
	request.Close = true
	response, err := http.DefaultClient.Do(request)
	Must(t, err)
	defer response.Body.Close()
	body, err := io.ReadAll(response.Body)
	Must(t, err)
	return response.StatusCode, string(body)
}

func cross(t testing.TB, g []*client.Group, data, into []byte) {
	t.Helper()
	ctx := Context(t)
	receiving := g[1].Irecv(ctx, 0, 0, client.Tensor{Data: into})
	Must(t, g[0].Send(ctx, 1, 0, client.Tensor{Data: data}))
	if _, err := receiving.Wait(); err != nil || !bytes.Equal(data, into) {
		t.Fatalf("the data differs: %v", err)
	}
}

func TestMetricsCountLinksOperationsAndErrors(t *testing.T) {
	cluster := Start(t, 2, daemon.Config{Links: 1})
	g := cluster.Group("job", 0, 1)
	cross(t, g, Noise(3<<20, 1), make([]byte, 3<<20))
	Must(t, g[1].Close())
	Fails(t, g[0].Send(Context(t), 1, 0), client.ErrPeerLost)
	_, text := get(t, cluster.Daemons[0], "/metrics")
	const labels = `{interface="lo",peer="n1",role="out",tag="1",transport="tcp"}`
	for _, want := range []string{
		"p2pd_link_sent_bytes_total" + labels + " 3.145728e+06", "p2pd_link_sent_chunks_total" + labels + " 3", `p2pd_members{state="live"} 2`,
		`p2pd_operations_total{operation="send"} 2`, `p2pd_operation_bytes_total{operation="send"} 3.145728e+06`,
		`p2pd_operation_errors_total{cause="peer_lost",operation="send"} 1`, `p2pd_link_frames_sent_total{kind="chunk"} 3`,
	} {
		if !strings.Contains(text, want+"\n") {
			t.Errorf("no line %s", want)
		}
	}
	if problems, err := promlint.New(strings.NewReader(text)).Lint(); err != nil || len(problems) > 0 {
		t.Error(problems, err)
	}
}

func TestKeysRotateUnderTrafficWithNoSplit(t *testing.T) {
	old, fresh := keyfile.NewKey(), keyfile.NewKey()
	cluster := Start(t, 2, daemon.Config{Keys: [][]byte{old}, Idle: time.Millisecond})
	g, data := cluster.Group("job", 0, 1), Noise(4<<20, 1)
	for _, keys := range [][][]byte{{old, fresh}, {fresh, old}, {fresh}} {
		for _, d := range cluster.Daemons {
			sending := g[0].Isend(Context(t), 1, 1, client.Tensor{Data: data})
			receiving := g[1].Irecv(Context(t), 0, 1)
			Must(t, d.SetKeys(keys))
			for _, f := range []*client.Future{sending, receiving} {
				_, err := f.Wait()
				Must(t, err)
			}
			status := cluster.AwaitStatus(0, "the data links to close, so that new ones must shake hands", func(s client.Status) bool { return len(s.Links) == 1 })
			if cross(t, g, data, make([]byte, len(data))); len(status.Lost) > 0 {
				t.Fatal("the cluster split")
			}
		}
	}
	cluster.Add(func(c *daemon.Config) { c.Keys = [][]byte{fresh} })
	cross(t, cluster.Group("after", 1, 2), data, make([]byte, len(data)))
	cluster.Add(func(*daemon.Config) {})
	cluster.AwaitStatus(3, "the old key to be refused", func(s client.Status) bool { return strings.Contains(fmt.Sprint(s.Problems), "different cluster keys") })
}

func TestBenchNeedsNothingOfTheOtherNode(t *testing.T) {
	d := Start(t, 2, daemon.Config{Links: 1}).Connect(0)
	result, err := d.Bench(Context(t), "n1", 200*time.Millisecond)
	if err != nil || result.Bytes == 0 || len(result.Links) != 1 || result.Links[0].SentBytes < result.Bytes {
		t.Fatal(result, err)
	}
	_, err = d.Bench(Context(t), "n0", time.Second)
	Fails(t, err, client.ErrInvalid, "not another node")
}
