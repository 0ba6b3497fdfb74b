package daemon_test

import (
	"bytes"
	"io"
	"math"
	"os"
	"slices"
	"testing"

	"p2pd/client"
	"p2pd/internal/daemon"
	"p2pd/internal/proto"
	"p2pd/internal/reduce"
	"p2pd/internal/schedule"
	"p2pd/internal/shm"
	. "p2pd/internal/testbed"
)

// The fuzzed client's regions have the numbers of their uses.
var fuzzedRegions = map[proto.Use]int64{
	proto.UseTensors: 1 << 20, proto.UseSendStaging: proto.StagingSize, proto.UseRecvStaging: proto.StagingSize,
	proto.UseWork: proto.WorkSize, proto.UseBounce: proto.BounceSize, proto.UseBank: 2 * proto.SmallWorkSize,
}

// fuzzedKinds leaves out the frames that make a daemon turn to other nodes or to its host.
var fuzzedKinds = []proto.Kind{
	proto.KindUnmap, proto.KindJoin, proto.KindLeave, proto.KindSend, proto.KindRecv, proto.KindAccept, proto.KindCopied,
	proto.KindDelivered, proto.KindCancel, proto.KindCollective, proto.KindPush, proto.KindAbstain, proto.KindResume, proto.KindMove,
}

func encodeAll(frames ...interface{ Append([]byte) []byte }) (stream []byte) {
	for _, f := range frames {
		stream = f.Append(stream)
	}
	return stream
}

func addSessions(f *testing.F) {
	const size = 300_000
	staged := proto.Place{Where: proto.Staged}
	tensor := proto.Place{Where: proto.Shared, Region: uint64(proto.UseTensors)}
	bounce := proto.Place{Where: proto.Shared, Region: uint64(proto.UseBounce), Offset: 4096}
	sum := proto.Call{Kind: uint8(schedule.AllReduce), Reduction: uint8(reduce.Sum), DType: "int8", Element: 1, Size: size}
	bank := proto.Area{Region: uint64(proto.UseBank), Offset: proto.SmallWorkSize}

	for _, place := range []proto.Place{staged, tensor, bounce} {
		send := proto.Send{Op: 2, Group: 1, Seq: 1, Size: size, Place: place, Meta: []byte("meta")}
		named := proto.Recv{Op: 3, Group: 1, Size: size, Place: place, Meta: []byte("meta")}
		fill, drain := proto.Copied{Op: 2, Ticket: math.MaxInt64}, proto.Copied{Op: 3, Ticket: 1}
		f.Add(encodeAll(named, send, fill, drain, proto.Delivered{Op: 3}))
		f.Add(encodeAll(send, proto.Recv{Op: 3, Group: 1}, proto.Accept{Op: 3, Place: place}, fill, proto.Cancel{Op: 3, Code: proto.Mismatch}))
		f.Add(encodeAll(named, proto.Cancel{Op: 3, Code: proto.Cancelled}, proto.Unmap{}, send))
		f.Add(encodeAll(proto.Collective{Op: 2, Group: 1, Seq: 1, Call: sum, In: place, Out: staged, Work: bank}, fill, fill))
	}
	f.Add(encodeAll(proto.Move{Op: 2, Handle: 1, Region: bank.Region, Length: 10, Slot: bank.Offset}))

	record := proto.GroupRecord{
		Name: "old", Nonce: []byte("nonce"), Roster: proto.Roster{Epoch: 7, Attempt: 1, Nodes: []string{"n0", "n0", "gone"}}, Ended: 3, Written: 4,
		Peers: []proto.PeerRecord{{Rank: 1, Matched: 2, Doubtful: 3}},
		Gone:  []proto.Departure{{Rank: 1, Cause: "why", Cut: true}, {Rank: 2, Cause: "why"}},
	}
	f.Add(encodeAll(proto.Resume{Group: 9, GroupRecord: record}, proto.Send{Op: 2, Group: 9, Seq: 1}, proto.Leave{Group: 9}))
}

// FuzzSession has a client with every kind of region say anything about messages, collectives and groups.
// The daemon may drop it, but must go on, and keep nothing of it.
func FuzzSession(f *testing.F) {
	addSessions(f)
	cluster := Start(f, 1, daemon.Config{})
	observer := cluster.Connect(0)
	files := map[proto.Use]*os.File{}
	for use, size := range fuzzedRegions {
		file, err := shm.Create(size)
		Must(f, err)
		f.Cleanup(func() { file.Close() })
		files[use] = file
	}

	f.Fuzz(func(t *testing.T, stream []byte) {
		c := dialRaw(t, cluster.Daemons[0]).hello()
		c.write(proto.Join{Op: 1, Size: 1, Nonce: Noise(16, 1), Name: "job"}).await(proto.KindJoined)
		for use, file := range files {
			c.write(proto.Map{Region: uint64(use), Size: fuzzedRegions[use], Use: use}, file)
		}

		frames := proto.Scanner{Read: bytes.NewReader(stream).Read}
		for {
			kind, body, err := frames.Next()
			if err != nil {
				break
			}
			if slices.Contains(fuzzedKinds, kind) {
				c.write(rawFrame{kind, body})
			}
		}
		Must(t, c.socket.CloseWrite())
		_, err := io.Copy(io.Discard, c.socket)
		if os.IsTimeout(err) {
			t.Fatal("the session does not end")
		}

		var status client.Status
		status, err = observer.Status(Context(t), "")
		if err != nil || len(status.Groups) > 0 {
			t.Fatalf("the daemon has the groups %+v, and says %v", status.Groups, err)
		}
	})
}
