package safetensors

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"strings"
	"testing"
)

const goodHeader = `{"b":{"dtype":"F4","shape":[6],"data_offsets":[8,11]},"a":{"dtype":"BF16","shape":[2,2],"data_offsets":[0,8]},"__metadata__":{"k":"v"}} `

func file(header string, data int) []byte {
	return append(append(binary.LittleEndian.AppendUint64(nil, uint64(len(header))), header...), make([]byte, data)...)
}

func index(content []byte) (int64, []Tensor, error) {
	return Index(bytes.NewReader(content), int64(len(content)))
}

func TestTensorsComeInFileOrderAndEveryTruncationIsCalledThat(t *testing.T) {
	whole := file(goodHeader, 11)
	header, tensors, err := index(whole)
	if want := fmt.Sprintf("[{a bfloat16 [2 2] %d 8} {b F4 [6] %d 3}]", header, header+8); err != nil || fmt.Sprint(tensors) != want {
		t.Fatal(tensors, err)
	}
	for cut := range whole {
		if _, _, err := index(whole[:cut]); err == nil || !strings.Contains(err.Error(), "truncated") {
			t.Fatalf("cut at %d: %v", cut, err)
		}
	}
}

func TestOtherFaultsAreNamed(t *testing.T) {
	for want, content := range map[string][]byte{
		`but with "version "`: []byte("version https://git-lfs.github.com/spec/v1\n"),
		"not a JSON object":   file("[1]", 0),
		"1 stray bytes":       file(goodHeader, 12),
		`"b" starts at byte`:  file(strings.Replace(goodHeader, "[8,11]", "[9,11]", 1), 11),
		"cannot lie at":       file(strings.Replace(goodHeader, "[2,2]", "[2,3]", 1), 11),
	} {
		if _, _, err := index(content); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
}

func FuzzIndex(f *testing.F) {
	f.Add(goodHeader, uint8(11))
	f.Fuzz(func(t *testing.T, header string, data uint8) {
		content := file(header, int(data))
		end, tensors, err := index(content)
		for _, tensor := range tensors {
			end += tensor.Size
		}
		if err == nil && end != int64(len(content)) {
			t.Fatalf("the index covers %d bytes of %d", end, len(content))
		}
	})
}
