package daemon_test

import (
	"bytes"
	"flag"
	"io"
	"math"
	"math/rand/v2"
	"os"
	"reflect"
	"slices"
	"testing"
	"time"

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
	proto.UseBounce: proto.BounceSize, proto.UseBank: 2 * proto.SmallWorkSize,
}

// fuzzedKinds leaves out the frames that make a daemon turn to other nodes or to its host. Attach and Enter are played too, with new memory.
var fuzzedKinds = []proto.Kind{
	proto.KindUnmap, proto.KindJoin, proto.KindLeave, proto.KindSend, proto.KindRecv, proto.KindAccept, proto.KindCopied,
	proto.KindDelivered, proto.KindCancel, proto.KindCollective, proto.KindPush, proto.KindAbstain, proto.KindResume, proto.KindMove,
	proto.KindSaved, proto.KindSucceeded, proto.KindOpenStream, proto.KindLook, proto.KindCloseStream, proto.KindStep, proto.KindLabel,
}

// script is what one client says once it has joined.
type script []interface{ Append([]byte) []byte }

func (s script) encode() (stream []byte) {
	for _, f := range s {
		stream = f.Append(stream)
	}
	return stream
}

func sampleScripts() (scripts []script) {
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
		scripts = append(scripts, script{&named, &send, &fill, &drain, &proto.Delivered{Op: 3}})
		scripts = append(scripts, script{&send, &proto.Recv{Op: 3, Group: 1}, &proto.Accept{Op: 3, Place: place}, &fill, &proto.Cancel{Op: 3, Code: proto.Mismatch}})
		scripts = append(scripts, script{&named, &proto.Cancel{Op: 3, Code: proto.Cancelled}, &proto.Unmap{}, &send})
		scripts = append(scripts, script{&proto.Collective{Op: 2, Group: 1, Seq: 1, Call: sum, In: place, Out: staged, Work: bank}, &fill, &fill})
	}
	scripts = append(scripts, script{&proto.Move{Op: 2, Handle: 1, Region: bank.Region, Length: 10, Slot: bank.Offset}})

	// With records, both ends may attach at once. The sender's ring has bytes waiting.
	receiver, sender := openEnd(receiverOp, "n0"), openEnd(senderOp, "n0")
	receiver.Record, sender.Record = recordOf("n0"), recordOf("n0")
	connect := script{&receiver, &proto.Attach{Op: receiverOp}, &sender, &proto.Attach{Op: senderOp}, &proto.Look{Op: senderOp}}
	scripts = append(scripts, slices.Concat(connect, script{&proto.CloseStream{Op: senderOp}, &proto.Look{Op: receiverOp}}))
	scripts = append(scripts, slices.Concat(connect, script{&proto.Cancel{Op: receiverOp, Code: proto.Failed}, &proto.CloseStream{Op: receiverOp}}))
	listener, caller := openEnd(receiverOp, ""), openEnd(senderOp, "n0")
	scripts = append(scripts, script{&listener, &caller, &proto.Cancel{Op: senderOp, Code: proto.Cancelled}, &proto.Attach{Op: receiverOp}})

	enter := proto.Enter{Op: 2, Request: `{"job":"job","create":true,"grace_ms":100}`}
	for _, last := range []string{`{"action":"commit","number":1,"ok":true}`, `{"action":"filled","number":1}`, `{"action":"leave"}`} {
		regroup := proto.Step{Op: 3, Membership: 2, Request: `{"action":"regroup"}`}
		scripts = append(scripts, script{
			new(enter), &regroup, &proto.Step{Op: 4, Membership: 2, Request: `{"action":"why"}`}, &proto.Cancel{Op: 3, Code: proto.TimedOut},
			&proto.Step{Op: 5, Membership: 2, Request: last}, &proto.Cancel{Op: 2, Code: proto.Cancelled},
		})
	}

	record := proto.GroupRecord{
		Name: "old", Nonce: []byte("nonce"), Roster: proto.Roster{Epoch: 7, Attempt: 1, Nodes: []string{"n0", "n0", "gone"}, Sites: []string{"x", "x", ""}},
		Progress: proto.Progress{Ended: 3, Abandoned: 4, Stable: 2},
		Peers:    []proto.PeerRecord{{Rank: 1, Sent: 3, Pending: 2, Ledger: proto.Ledger{Ended: proto.Ranges{0, 3}, Failed: proto.Ranges{1, 2}}}},
		Gone:     []proto.Departure{{Rank: 2, Cause: "why"}},
	}
	scripts = append(scripts, script{&proto.Resume{Group: 9, GroupRecord: record}, &proto.Send{Op: 2, Group: 9, Seq: 1}, &proto.Recv{Op: 3, Group: 9, Src: 1, Seq: 4}, &proto.Leave{Group: 9}})

	again := proto.Collective{Op: 2, Group: 1, Seq: 1, Call: sum, In: tensor, Out: tensor, Work: bank}
	again.Overwrites, again.Final, again.Marks = true, proto.Ranges{0, 73728}, bounce
	scripts = append(scripts, script{&again})

	alone := proto.GroupRecord{Name: "old", Nonce: []byte("nonce"), Roster: proto.Roster{Epoch: 7, Attempt: 1, Nodes: []string{"n0"}, Sites: []string{""}}}
	alone.Progress = proto.Progress{Ended: 1, Stable: 1}
	kept := proto.Collective{Op: 2, Group: 9, Seq: 2, Call: proto.Call{Kind: uint8(schedule.Barrier), Element: 1}, Kept: true}
	return append(scripts, script{&proto.Resume{Group: 9, GroupRecord: alone}, &kept, &proto.Succeeded{Group: 9, Seq: 3}, &proto.Saved{Op: 2}, &proto.Leave{Group: 9}})
}

// arena is a daemon, and the memory that each of its fuzzed clients maps.
type arena struct {
	daemon   *daemon.Daemon
	observer *client.Daemon
	files    map[proto.Use]*os.File
}

func newArena(t testing.TB) arena {
	// A stream's sender may outlive its client by the grace, and those must not pile up.
	cluster := Start(t, 1, daemon.Config{Grace: 200 * time.Millisecond})
	s := arena{cluster.Daemons[0], cluster.Connect(0), map[proto.Use]*os.File{}}
	for use, size := range fuzzedRegions {
		memory, err := shm.NewGrowing(size)
		Must(t, err)
		t.Cleanup(memory.Close)
		if use != proto.UseBank {
			size = 1 << 20
		}
		Must(t, memory.Grow(size))
		s.files[use] = memory.File
	}
	return s
}

// play has a client say the frames of a stream. The daemon may drop it, but must go on, and keep no group of it.
func (s arena) play(t *testing.T, stream []byte) {
	c := dialRaw(t, s.daemon).hello()
	defer c.socket.Close()
	c.write(proto.Join{Op: 1, Size: 1, Nonce: Noise(16, 1), Name: "job"}).await(proto.KindJoined)
	for use, file := range s.files {
		c.write(proto.Map{Region: uint64(use), Size: fuzzedRegions[use], Use: use}, file)
	}
	c.write(proto.Status{Op: 2, Local: true}).await(proto.KindDone) // so the regions were taken

	frames := proto.Scanner{Read: bytes.NewReader(stream).Read}
	for {
		kind, body, err := frames.Next()
		if err != nil {
			break
		}
		switch {
		case kind == proto.KindAttach:
			r := newStreamRing(t, smallestRing)
			if bytes.HasPrefix(body, []byte{senderOp}) {
				r.setPosition(300_000)
			}
			c.write(rawFrame{kind, body}, r.file)
			r.file.Close()
		case kind == proto.KindEnter:
			record := newRecord(t)
			c.write(rawFrame{kind, body}, record)
			record.Close()
		case slices.Contains(fuzzedKinds, kind):
			c.write(rawFrame{kind, body})
		}
	}
	Must(t, c.socket.CloseWrite())
	_, err := io.Copy(io.Discard, c.socket)
	if os.IsTimeout(err) {
		t.Fatalf("the session does not end after %x", stream)
	}

	status, err := s.observer.Status(Context(t), "")
	if err != nil || len(status.Groups) > 0 {
		t.Fatalf("after %x the daemon has the groups %+v, and says %v", stream, status.Groups, err)
	}
}

func FuzzSession(f *testing.F) {
	for _, sample := range sampleScripts() {
		f.Add(sample.encode())
	}
	f.Fuzz(newArena(f).play)
}

// numbersIn returns all the integer fields beneath a value.
func numbersIn(v reflect.Value) (numbers []reflect.Value) {
	switch kind := v.Kind(); {
	case v.CanInt() || v.CanUint():
		return []reflect.Value{v}
	case kind == reflect.Pointer || kind == reflect.Interface:
		return numbersIn(v.Elem())
	case kind == reflect.Struct:
		for i := range v.NumField() {
			numbers = append(numbers, numbersIn(v.Field(i))...)
		}
	case kind == reflect.Slice && v.Type() != reflect.TypeFor[[]byte]():
		for i := range v.Len() {
			numbers = append(numbers, numbersIn(v.Index(i))...)
		}
	}
	return numbers
}

var scriptSeeds = flag.Uint64("scripts", 200, "how many scripts get extreme numbers")

// A fuzzer that changes bytes seldom hits on these values, or keeps the rest of a frame whole.
func TestNoExtremeNumberInAFrameHarmsTheDaemon(t *testing.T) {
	t.Parallel()
	extremes := []int64{math.MinInt64, -4096, -1, 0, 1, 2, 3, 4, 5, 1 << 20, math.MaxInt32, 1 << 40, math.MaxInt64}
	s := newArena(t)
	for seed := range *scriptSeeds {
		random, samples := rand.New(rand.NewPCG(seed, 0)), sampleScripts()
		sample := samples[random.IntN(len(samples))]
		numbers := numbersIn(reflect.ValueOf(sample))
		for range 1 + random.IntN(3) {
			field, value := numbers[random.IntN(len(numbers))], extremes[random.IntN(len(extremes))]
			field.Set(reflect.ValueOf(value).Convert(field.Type()))
		}
		s.play(t, sample.encode())
	}
	Await(t, "the last stream to end", func() bool {
		status, err := s.observer.Status(Context(t), "")
		Must(t, err)
		return len(status.Connections) == 0
	})
}
