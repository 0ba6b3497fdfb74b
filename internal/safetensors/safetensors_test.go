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
	if want := fmt.Sprintf("[{a bfloat16 [2 2] %d 8} {b float4_e2m1fn_x2 [3] %d 3}]", header, header+8); err != nil || fmt.Sprint(tensors) != want {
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
		`but with "<!DOCTYP"`: []byte("<!DOCTYPE html>"),
		"Git LFS pointer":     []byte("version https://git-lfs.github.com/spec/v1\n"),
		"not a JSON object":   file("[1]", 0),
		"1 stray bytes":       file(goodHeader, 12),
		`"b" starts at byte`:  file(strings.Replace(goodHeader, "[8,11]", "[9,12]", 1), 12),
		"F4 of shape [7]":     file(strings.Replace(goodHeader, "[6]", "[7]", 1), 11),
		"cannot lie at":       file(strings.Replace(goodHeader, "[2,2]", "[2,3]", 1), 11),
	} {
		if _, _, err := index(content); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
}

func TestPackedTypesThatPyTorchLacksAreWrittenAsTheyWereRead(t *testing.T) {
	for _, entry := range []string{`"dtype":"F4","shape":[2,3]`, `"dtype":"F6_E2M3","shape":[4]`, `"dtype":"F6_E3M2","shape":[2,2]`} {
		_, tensors, err := index(file(`{"w":{`+entry+`,"data_offsets":[0,3]}}`, 3))
		if err != nil {
			t.Fatal(err)
		}
		header, _, err := Lay(tensors, "")
		if err != nil || !bytes.Contains(header, []byte(entry)) {
			t.Errorf("%s became %q, %v", entry, header, err)
		}
	}
}

func TestNoFileIsLaidOutThatSafetensorsWouldRefuse(t *testing.T) {
	for want, tensor := range map[string]Tensor{
		"no dtype complex128": {Name: "w", DType: "complex128", Size: 16},
		"needs a dimension":   {Name: "w", DType: "float4_e2m1fn_x2", Size: 1},
		"its name is taken":   {Name: "__metadata__", DType: "uint8", Size: 1},
		"allows 100 MB":       {Name: strings.Repeat("w", maxHeader), DType: "uint8", Size: 1},
	} {
		_, _, err := Lay([]Tensor{tensor}, "")
		if err == nil || !strings.Contains(err.Error(), want) {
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
