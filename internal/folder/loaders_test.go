package folder_test

import (
	"fmt"
	"strings"
	"testing"
)

const (
	shard1 = "model-00001-of-00002.safetensors"
	shard2 = "model-00002-of-00002.safetensors"
	index  = "model.safetensors.index.json"
	shards = shard1 + " " + shard2 + " " + index
)

func TestWhatALoaderWouldConfuseIsRefusedByName(t *testing.T) {
	for _, c := range []struct {
		why, coming       string
		oneFile           bool
		refused, harmless string // what the destination holds
	}{
		{why: "transformers prefers one file", coming: shards + " config.json", refused: "model.safetensors", harmless: "config.json README.md optimizer.pt training_args.bin rng_state.pth"},
		{why: "vLLM follows the index", coming: "model.safetensors", refused: shards, harmless: "._model.safetensors checkpoint-5/model.safetensors"},
		{why: "another number of shards", coming: shards, refused: "model-00003-of-00003.safetensors", harmless: index},
		{why: "safetensors come before .bin", coming: "pytorch_model.bin", refused: "model.safetensors " + index, harmless: "notes.txt"},
		{why: "use_safetensors=False", coming: "model.safetensors", refused: "pytorch_model-00001-of-00002.bin pytorch_model.bin.index.json"},
		{why: "one .bin before shards", coming: "pytorch_model-00001-of-00001.bin pytorch_model.bin.index.json", refused: "pytorch_model.bin"},
		{why: "vLLM prefers Mistral's", coming: shards, refused: "consolidated.safetensors"},
		{why: "vLLM reads every file", coming: "b.safetensors config.json", refused: "a.safetensors"},
		{why: "a model beside a stray file", coming: shards, refused: "a.safetensors"},
		{why: "a collection grows", coming: "cat.safetensors step-2.safetensors", harmless: "cat.safetensors dog.safetensors step-1.safetensors"},
		{why: "a collection beside a model", coming: "cat.safetensors", refused: "model.safetensors part-1-of-2.safetensors"},
		{why: "only some ranks' files are replaced", coming: "rank0.safetensors", refused: "rank1.safetensors", harmless: "rank0.safetensors"},
		{why: "vLLM reads every .pt", coming: "config.json b.pt", refused: "a.bin a.pt", harmless: "scheduler.pt"},
		{why: "a variant is not the default", coming: "unet/diffusion_pytorch_model.fp16.safetensors", refused: "unet/diffusion_pytorch_model.safetensors", harmless: "vae/diffusion_pytorch_model.safetensors"},
		{why: "diffusers prefers an index", coming: "diffusion_pytorch_model.fp16.safetensors", refused: "diffusion_pytorch_model.safetensors.fp16.index.json diffusion_pytorch_model.safetensors.index.fp16.json"},
		{why: "an old adapter is applied", coming: "model.safetensors", refused: "adapter_config.json adapter_model.safetensors"},
		{why: "peft prefers safetensors", coming: "adapter_model.bin adapter_config.json", refused: "adapter_model.safetensors", harmless: shards + " config.json"},
		{why: "global metadata comes first", coming: "__0.metadata __0_0.distcp", refused: ".metadata"},
		{why: "metadata holds offsets", coming: "__0_0.distcp", refused: ".metadata", harmless: "__0_0.distcp"},
		{why: "metadata names its files", coming: ".metadata __0_0.distcp", harmless: ".metadata __0_0.distcp __1_0.distcp"},
		{why: "ranks' files are gathered", coming: "__1_0.distcp", harmless: ".metadata __0_0.distcp"},
		{why: "shards are gathered", coming: shard2, harmless: shard1 + " " + index},
		{why: "only some shards are replaced", coming: shard2, refused: shard1 + " " + index, harmless: shard2},
		{why: "the weights have moved", coming: "config.json sub/model.safetensors", refused: "model.safetensors"},
		{why: "the fast tokenizer comes first", coming: "tokenizer.model tokenizer_config.json", refused: "chat_template.jinja tokenizer.json", harmless: shards},
		{why: "this is no model", coming: "a.json sub/b.bin", harmless: "sub/c.bin sub/d.pt model.safetensors"},

		{why: "one file over shards", coming: "model.safetensors", oneFile: true, refused: shards, harmless: "model.fp16.safetensors lora.safetensors"},
		{why: "one shard beside a file", coming: shard1, oneFile: true, refused: "model.safetensors"},
		{why: "one shard again", coming: shard1, oneFile: true, harmless: shards + " config.json"},
		{why: "one of a collection", coming: "b.safetensors", oneFile: true, harmless: "a.safetensors model.safetensors"},
		{why: "one more in a model's folder", coming: "b.safetensors", oneFile: true, refused: "model.safetensors", harmless: "config.json"},
		{why: "data for a model's folder", coming: "voices.pt", oneFile: true, harmless: "config.json model.safetensors"},
		{why: "only a config", coming: "config.json", oneFile: true, harmless: shards},
	} {
		t.Run(c.why, func(t *testing.T) {
			coming := named(c.coming, "n")
			from := coming.write(t)
			if c.oneFile {
				from += "/" + c.coming
			}
			old := named(c.refused+" "+c.harmless, "o")
			to := old.write(t)
			err := receive(t.Context(), from, to, false)
			if c.refused == "" {
				must(t, err)
				old.with(coming).expect(t, to)
				return
			}

			fails(t, err, append(strings.Fields(c.refused), "--delete")...)
			old.expect(t, to)
			must(t, receive(t.Context(), from, to, true))
			coming.expect(t, to)
			must(t, receive(t.Context(), from, named(c.harmless, "o").write(t), false))
		})
	}
}

func TestTheNameThatAFileIsGivenIsWhatCounts(t *testing.T) {
	from, to := named("step-5", "n").write(t), named(shards, "o").write(t)
	fails(t, receive(t.Context(), from+"/step-5", to+"/model.safetensors", true), shard1, "remove them, or choose another folder")
	named(shards, "o").expect(t, to)
}

func TestARefusalOfOneFileSaysThatDeleteLeavesOnlyThat(t *testing.T) {
	from, to := named("model.safetensors", "n").write(t), named(shards+" config.json", "o").write(t)
	fails(t, receive(t.Context(), from+"/model.safetensors", to, false), "removes everything there but model.safetensors")
}

func TestARefusalOfManyShardsStaysShort(t *testing.T) {
	old := tree{}
	for i := range 163 {
		old[fmt.Sprintf("model-%05d-of-00163.safetensors", i+1)] = ""
	}
	fails(t, receive(t.Context(), named("model.safetensors", "n").write(t), old.write(t), false), "model-00012-of-00163.safetensors and 151 more")
}
