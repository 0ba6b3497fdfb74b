package daemon_test

import (
	"strings"
	"testing"

	"p2pd/client"
	"p2pd/internal/daemon"
	"p2pd/internal/proto"
	"p2pd/internal/shm"
	. "p2pd/internal/testbed"
	"p2pd/internal/wire"
)

// The receiver's daemon dies with the match still queued, so its client posts the receive again as if nothing had happened.
// That must not take the next message for the first.
func TestAMatchThatDiesWithItsDaemonIsMadeAgain(t *testing.T) {
	t.Parallel()
	const size = 256 << 10
	cluster, ctx := Start(t, 2, daemon.Config{}), Context(t)
	kill := cluster.Spawn(1)
	sender := dialRaw(t, cluster.Daemons[0]).hello().write(proto.Join{Op: 1, Size: 2, Nonce: Noise(16, 1), Name: "job"})
	receiver, err := cluster.Connect(1).Group(ctx, "job", 1, 2)
	Must(t, err)
	sender.await(proto.KindJoined)
	receiving := receiver.Irecv(ctx, 0, 0, client.Tensor{Data: make([]byte, size)})

	// The sender never fills its slots, so the first message is matched and does not arrive.
	staging, err := shm.Create(proto.StagingSize)
	Must(t, err)
	defer staging.Close()
	sender.write(proto.Map{Region: 1, Size: proto.StagingSize, Use: proto.UseSendStaging}, staging)
	description := wire.Writer(nil).U8(0).Int(1).Text("").Text("buffer").Text("uint8").Sizes([]int64{size}).I64(size)
	first := proto.Send{Op: 2, Group: 1, Dst: 1, Seq: 1, Size: size, Place: proto.Place{Where: proto.Staged}, Meta: description}
	sender.write(first).write(proto.Send{Op: 3, Group: 1, Dst: 1, Seq: 2, Meta: wire.Writer(nil).U8(1).Int(0)})
	cluster.AwaitStatus(0, "the match", func(s client.Status) bool {
		return len(s.Groups[0].Waiting) == 2 && strings.Contains(s.Groups[0].Waiting[0], "bytes have crossed")
	})

	kill()
	cluster.Revive(1)
	cluster.AwaitStatus(1, "the match again", func(s client.Status) bool {
		return len(s.Groups) == 1 && len(s.Groups[0].Waiting) == 1 && strings.Contains(s.Groups[0].Waiting[0], "have arrived")
	})
	sender.write(proto.Cancel{Op: 2, Code: proto.Cancelled})
	_, err = receiving.Wait()
	Fails(t, err, client.ErrAborted, "stopped sending")
}
