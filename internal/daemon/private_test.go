package daemon_test

import (
	"crypto/rand"
	"fmt"
	"strings"
	"testing"

	"p2pd/client"
	"p2pd/internal/daemon"
	"p2pd/internal/keyfile"
	"p2pd/internal/proto"
	. "p2pd/internal/testbed"
	"p2pd/internal/wire"
)

func alone(c *daemon.Config) { c.Private, c.Seeds, c.Socket = true, nil, "@p2pd-test-"+rand.Text() }

func gossipOf(d *daemon.Daemon) string {
	_, port, _ := d.Ports()
	return fmt.Sprint("127.0.0.1:", port)
}

func (c *rawClient) meet(node string, addresses ...string) (done proto.Done) {
	c.t.Helper()
	r := wire.NewReader([]byte(c.write(proto.Meet{Op: 1, Node: node, Addresses: strings.Join(addresses, " ")}).await(proto.KindDone)))
	done.Parse(&r)
	return done
}

func deserted(d *daemon.Daemon) bool {
	select {
	case <-d.Deserted():
		return true
	default:
		return false
	}
}

func TestAPrivateDaemonMeetsTheNodeThatItIsToldOf(t *testing.T) {
	t.Parallel()
	cluster := Start(t, 0, daemon.Config{})
	seed, joiner := cluster.Add(alone), cluster.Add(alone)
	stranger := cluster.Add(func(c *daemon.Config) { alone(c); c.Keys = [][]byte{keyfile.NewKey()} })
	c := dialRaw(t, joiner).hello()
	for _, bad := range []struct {
		addresses []string
		code      proto.Code
		cause     string
	}{
		{[]string{"localhost:1"}, proto.Invalid, `"localhost:1" is not IP:PORT`},
		{nil, proto.Invalid, "is not IP:PORT"},
		{strings.Fields(strings.Repeat(gossipOf(seed)+" ", 65)), proto.Invalid, "at most 64"},
		{[]string{gossipOf(stranger)}, proto.PeerLost, `cannot join node "n0" at ` + gossipOf(stranger)},
		{[]string{gossipOf(joiner)}, proto.PeerLost, "another node answered"},
	} {
		if done := c.meet("n0", bad.addresses...); done.Code != bad.code || !strings.Contains(done.Text, bad.cause) {
			t.Fatalf("%v: got %+v, want %q", bad.addresses, done, bad.cause)
		}
	}
	if done := c.meet("n0", gossipOf(stranger), gossipOf(seed)); done != (proto.Done{Op: 1}) {
		t.Fatalf("one good address was not enough: %+v", done)
	}
	g := cluster.Group("job", 0, 1)
	sending := g[0].Isend(Context(t), 1, 0, client.Tensor{Data: Noise(1<<20, 1)})
	_, err := g[1].Recv(Context(t), 0, 0)
	Must(t, err)
	_, err = sending.Wait()
	Must(t, err)
}

func TestADeployedDaemonNeitherMeetsNorEndsForAClient(t *testing.T) {
	t.Parallel()
	cluster := Start(t, 1, daemon.Config{})
	other := cluster.Add(alone)
	if done := dialRaw(t, cluster.Daemons[0]).hello().meet("n1", gossipOf(other)); done.Code != proto.Refused {
		t.Fatalf("got %+v", done)
	}
	if deserted(cluster.Daemons[0]) { // Start attached a client, and it left
		t.Fatal("it would end")
	}
}

func TestAPrivateDaemonEndsWithItsLastClientAndLetsNoOtherIn(t *testing.T) {
	t.Parallel()
	cluster := Start(t, 0, daemon.Config{})
	d := cluster.Add(alone)
	first, second := cluster.Connect(0), cluster.Connect(0)
	first.Close()
	_, err := second.Status(Context(t), "")
	if Must(t, err); deserted(d) {
		t.Fatal("it would end under a client")
	}
	second.Close()
	Await(t, "the end", func() bool { return deserted(d) })
	_, err = client.Connect(Context(t), client.WithSocket(d.Socket()))
	Fails(t, err, nil)
}

func TestAPrivateDaemonEndsIfNoClientComes(t *testing.T) {
	t.Parallel()
	d := Start(t, 0, daemon.Config{}).Add(alone)
	Await(t, "the end", func() bool { return deserted(d) })
}
