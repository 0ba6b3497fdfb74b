package client_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"p2pd/client"
	"p2pd/internal/daemon"
	"p2pd/internal/shm"
	. "p2pd/internal/testbed"
	"p2pd/link"
)

// These tests punch whatever memfds the process has, so they run alone.

const holedSize = 3 << 20

func bytesTensor(data []byte) client.Tensor {
	return client.Tensor{DType: "uint8", Shape: []int64{int64(len(data))}, Data: data}
}

// memfds opens the process's shared memory anew, so that it can be punched after its client has closed it.
func memfds(t *testing.T) (files []*os.File) {
	paths, err := filepath.Glob("/proc/self/fd/*")
	Must(t, err)
	for _, path := range paths {
		target, _ := os.Readlink(path)
		if strings.HasPrefix(target, "/memfd:p2pd") {
			file, err := os.OpenFile(path, os.O_RDWR, 0)
			Must(t, err)
			files = append(files, file)
		}
	}
	return files
}

func punchAll(t *testing.T, files []*os.File) {
	for _, file := range files {
		Must(t, unix.Fallocate(int(file.Fd()), unix.FALLOC_FL_PUNCH_HOLE|unix.FALLOC_FL_KEEP_SIZE, 0, 1<<30))
	}
}

func closeAll(files []*os.File) {
	for _, file := range files {
		file.Close()
	}
}

func needTrap(t *testing.T) {
	err := shm.TrapHoles()
	if err != nil {
		t.Skip(err)
	}
}

// uses start an operation on rank 0's memory, and its counterpart on rank 1.
var uses = map[string]func(ctx context.Context, g []*client.Group, own, other client.Tensor) (*client.Future, *client.Future){
	"send": func(ctx context.Context, g []*client.Group, own, other client.Tensor) (*client.Future, *client.Future) {
		return g[0].Isend(ctx, 1, 0, own), g[1].Irecv(ctx, 0, 0, other)
	},
	"receive": func(ctx context.Context, g []*client.Group, own, other client.Tensor) (*client.Future, *client.Future) {
		sending := g[1].Isend(ctx, 0, 0, other)
		return g[0].Irecv(ctx, 1, 0, own), sending
	},
	"all-reduce": func(ctx context.Context, g []*client.Group, own, other client.Tensor) (*client.Future, *client.Future) {
		return g[0].IAllReduce(ctx, own, own, client.Sum), g[1].IAllReduce(ctx, other, other, client.Sum)
	},
}

func checkDaemonsWork(t *testing.T, cluster *Cluster, name string) {
	g, ctx, data := cluster.Group(name, 0, 1), Context(t), Noise(holedSize, 2)
	sending := g[0].Isend(ctx, 1, 0, client.Tensor{Data: data})
	got, err := g[1].Recv(ctx, 0, 0)
	Must(t, errors.Join(err, failure(sending)))
	if !bytes.Equal(got.Tensors[0].Data, data) {
		t.Fatal("another job got wrong bytes")
	}
}

// checkHoleInTensor punches a tensor that the daemon has mapped, and uses it again.
func checkHoleInTensor(t *testing.T, cluster *Cluster, use string, peer int) {
	g, ctx := cluster.Group(use, 0, peer), Context(t)
	memory, err := client.Alloc(holedSize)
	Must(t, err)
	defer memory.Close()
	own, other := bytesTensor(memory.Bytes()), bytesTensor(make([]byte, holedSize))
	first, second := uses[use](ctx, g, own, other)
	Must(t, errors.Join(failure(first), failure(second)))

	hole := own.Data[1<<20 : 2<<20]
	Must(t, unix.Madvise(hole, unix.MADV_REMOVE))
	first, second = uses[use](ctx, g, own, other)
	firstErr, secondErr := failure(first), failure(second)

	resident := make([]byte, len(hole)/os.Getpagesize())
	_, _, errno := unix.Syscall(unix.SYS_MINCORE, uintptr(unsafe.Pointer(&hole[0])), uintptr(len(hole)), uintptr(unsafe.Pointer(&resident[0])))
	if errno != 0 || slices.Max(resident) != 0 {
		t.Fatalf("%s: the daemon has filled the hole at its own expense (%v)", use, errno)
	}
	Fails(t, firstErr, client.ErrDaemon, "punched a hole")
	Fails(t, secondErr, client.ErrPeerLost, "punched a hole")
	Must(t, g[1].Close())
}

func TestAClientThatPunchesItsTensorIsDroppedAndCostsTheDaemonNothing(t *testing.T) {
	needTrap(t)
	for name, config := range map[string]daemon.Config{
		"sealed":     {Compress: link.Off},
		"plain":      {Compress: link.Off, Plaintext: true},
		"compressed": {Compress: link.On},
		"quic":       {Compress: link.Off, Transports: []link.Transport{link.QUIC}},
		"one node":   {},
	} {
		t.Run(name, func(t *testing.T) {
			cluster, peer := Start(t, 2, config), 1
			if name == "one node" {
				peer = 0
			}
			for use := range uses {
				checkHoleInTensor(t, cluster, use, peer)
			}
			checkDaemonsWork(t, cluster, "bystander")
		})
	}
}

func TestWithoutUserfaultfdHolesAreFoundBeforeEachOperation(t *testing.T) {
	cluster := Start(t, 2, daemon.Config{})
	cluster.Spawn(0, unix.SYS_USERFAULTFD)
	for use := range uses {
		checkHoleInTensor(t, cluster, use, 1)
	}
	checkDaemonsWork(t, cluster, "bystander")
}

func TestHolesInStagingAndWorkAreasAtAnyMomentHarmNoDaemon(t *testing.T) {
	needTrap(t)
	random := rand.New(rand.NewPCG(1, 1))
	for _, plain := range []bool{false, true} {
		cluster := Start(t, 2, daemon.Config{Plaintext: plain})
		for round, use := range []string{"send", "receive", "all-reduce", "all-reduce"} {
			g, ctx := cluster.Group(fmt.Sprint(round), 0, round%2), Context(t)
			own, other := bytesTensor(Noise(8<<20, 1)), bytesTensor(Noise(8<<20, 2))
			var err error
			for warm := false; err == nil; warm = true {
				var files []*os.File
				if warm {
					files = memfds(t)
				}
				first, second := uses[use](ctx, g, own, other)
				time.Sleep(time.Duration(random.IntN(2000)) * time.Microsecond)
				punchAll(t, files)
				err = errors.Join(failure(first), failure(second))
				closeAll(files)
			}
			Fails(t, err, nil, "punched a hole")
			Must(t, errors.Join(g[0].Close(), g[1].Close()))
		}
		checkDaemonsWork(t, cluster, "bystander")
	}
}

func TestAHoleInTheWorkAreaOfAFetchDropsItsClient(t *testing.T) {
	needTrap(t)
	cluster, ctx := Start(t, 1, daemon.Config{}), Context(t)
	d := cluster.Connect(0)
	_, err := d.Store("").Publish(ctx, "model", client.Tensor{Name: "weight", Data: Noise(holedSize, 1)})
	Must(t, err)
	files := memfds(t)
	defer closeAll(files)
	punchAll(t, files)

	_, err = d.Store("").Fetch(ctx, "model", client.FetchOptions{})
	Fails(t, err, client.ErrDaemon, "punched a hole")
	_, err = cluster.Connect(0).Store("").Fetch(ctx, "model", client.FetchOptions{})
	Must(t, err)
}
