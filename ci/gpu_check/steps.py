"""What the check runs.

In the commands, `python` is the interpreter that runs the check, `$RESULTS` is the folder that goes into the archive,
and `$SCRATCH` is one that does not.
"""

from __future__ import annotations

from typing import NamedTuple

DEFAULT = (
    "doctor",
    "tests",
    "conformance",
    "simulator",
    "examples",
    "bench",
    "reproducible",
    "passes",
    "convolutions",
)
_UNTIMED = ("doctor", "tests", "conformance", "simulator", "examples")
_REPRODUCIBLE_WORK = "mlp mlp-bfloat16 transformer transformer-bfloat16"
_GRIDS = {
    "float32": "--dtypes float32",
    "bfloat16": "--dtypes bfloat16",
    "integers": "--dtypes bool,uint8,int32 --largest 10000",
    "floats": "--dtypes float16,float64 --largest 10000",
    "complex": "--dtypes complex64,complex128 --largest 10000",
}


class Step(NamedTuple):
    seconds: float
    jobs: dict[str, str]  # shell commands by name, which run side by side
    essential: bool = False  # no later step can run without it, so it is never cut off


BUILD = Step(25, {"build": "python setup.py --quiet build_ext --inplace"}, essential=True)


class Steps(NamedTuple):
    """Builds the steps for one run."""

    device: str  # "cuda", or "cpu" in a rehearsal
    simulator: str  # the side that simulates this card
    small: bool = False
    part: str = "1/1"  # of the suite

    def by_name(self) -> dict[str, Step]:
        steps = {
            "doctor": Step(20, self._doctor()),
            "tests": Step(55, self._tests()),
            "conformance": Step(85, self._conformance()),
            "simulator": Step(45, self._against_the_simulator()),
            "examples": Step(35, self._examples()),
            "bench": Step(110, {"bench": self._bench()}),
            "reproducible": Step(45, self._table("reproducible", self._sized(_REPRODUCIBLE_WORK, "mlp-bfloat16"))),
            "passes": Step(35, self._table("passes", self._sized("", "MLP"))),
            "convolutions": Step(25, self._table("convolutions", f"--time {self._sized('', 'CNN')}")),
            "suite": Step(540, self._suite()),
        }
        at_once = {job: command for name in _UNTIMED for job, command in steps[name].jobs.items()}
        return steps | {"quick": Step(180, at_once)}

    def _sized(self, full: str, rehearsal: str) -> str:
        return rehearsal if self.small else full

    @property
    def _pytest(self) -> str:
        workers = f"-n {self._sized('auto', '0')} --maxprocesses 16 --dist worksteal"
        return f"python -m pytest -q -p no:cacheprovider {workers} --name-failures"

    def _grid(self, options: str, record: str) -> str:
        return f"python -m xtensor conformance {options} {self._sized('', '--only add --only sum')} --out {record}"

    def _doctor(self) -> dict[str, str]:
        return {"doctor": f"python -m xtensor doctor --require {self.device}", "demo": "python examples/digits.py"}

    def _tests(self) -> dict[str, str]:
        files = "tests/gpu tests/nn/test_cuda_convolution.py tests/numerics/test_cases.py"
        files += " tests/transforms/test_custom_kernel.py::test_two_texts_with_one_name_each_run"
        files += " tests/nn/test_quantized.py::test_a_model_computes_and_differentiates_as_its_dequantized_twin"
        files += " tests/varying/test_rules.py::test_a_compiled_program_has_the_plain_bits"
        files += " tests/varying/test_jit.py::test_donation"
        of_pytorch = "tests/pytorch/test_reproducible.py tests/pytorch/test_backend.py"
        return {
            "tests": f'{self._pytest} -m "not cuda_compile" {files} {self._sized("", "-k nan")}',
            "digest": "python tests/reproducible/training.py",
            "pytorch": f"{self._pytest} {self._sized('-m gpu', '-k strides_of_eager')} {of_pytorch}",
        }

    def _conformance(self) -> dict[str, str]:
        """Each grid is judged against the reference here, and CI holds the CPU against its record later."""
        jobs = {f"grid-{name}": self._grid(_GRIDS[name], f'"$RESULTS/conformance-{name}.xtr"') for name in _GRIDS}
        reproducible = "--reproducible --dtypes float32 --largest 300"
        jobs["grid-reproducible"] = self._grid(reproducible, '"$RESULTS/reproducible.xtr"')
        side = "reference" if self.device == "cpu" else self.device
        for model in self._sized("digits cnn gpt2", "digits").split():
            compare = f"python -m examples.compare_steps {model}"
            jobs[f"{model}-step"] = f'{compare} {side} --json "$RESULTS/{model}-step.json"'
            jobs[f"{model}-fast"] = f'{compare} {self.device} --fast-math --json "$RESULTS/{model}-fast.json"'
        return jobs

    def _against_the_simulator(self) -> dict[str, str]:
        """A grid fails if the two are further apart than their bounds. Every cell whose bits differ is recorded."""
        jobs = {"tensor-cores": f'python -m ci.gpu_check.tensor_cores {self.simulator} > "$RESULTS/tensor-cores.md"'}
        for dtype in self._sized("float32 bfloat16 float16 int32", "float32").split():
            options = f"--dtypes {dtype} --largest 300"
            card, simulated = f'"$SCRATCH/card-{dtype}.xtr"', f'"$RESULTS/simulated-{dtype}.xtr"'
            commands = [
                f"{self._grid(options, card)} & {self._grid(f'{options} --device {self.simulator}', simulated)}",
                "wait",
                f'python -m xtensor diff {card} {simulated} --exact > "$RESULTS/simulator-{dtype}.txt"',
                f"python -m xtensor diff {card} {simulated}",
            ]
            jobs[f"simulator-{dtype}"] = "; ".join(commands)
        return jobs

    def _examples(self) -> dict[str, str]:
        gpt2, model = "python -m examples.gpt2", '--model "${GPT2:-random}"'
        tuning = f'--bfloat16 --steps {self._sized("30", "1")} --out "$SCRATCH/tuned"'
        return {
            "cnn": f"python examples/digits_cnn.py {self._sized('', '--epochs 1')}",
            "gpt2-check": f"{gpt2} check {model}",
            "gpt2-generate": f"{gpt2} generate {model}",
            "gpt2-finetune": f"{gpt2} finetune README.md {model} {tuning}",
        }

    def _bench(self) -> str:
        work = self._sized("mlp transformer lstm cnn embedding op call gpt2", "op")
        peers = self._sized("xtensor xtensor-fast jax-highest torch", "xtensor")
        files = '--out "$RESULTS/benchmark.json" --chart "$SCRATCH/benchmark.svg"'
        options = f"--device {self.device} --only {work} --peers {peers} --rounds 1"
        return f"python -m benchmarks {options} {files} $BENCH_ARGS"

    def _table(self, benchmark: str, arguments: str) -> dict[str, str]:
        """A benchmark that prints each row when it has it."""
        return {benchmark: f'python -m benchmarks.{benchmark} {arguments} > "$RESULTS/{benchmark}.md"'}

    def _suite(self) -> dict[str, str]:
        options = f'-m "not cuda_compile" --timeout 200 --part {self.part}'
        command = f"{self._pytest} {options} {self._sized('', 'tests/core/test_float0.py')} $PYTEST_ARGS"
        return {f"suite-{self.part.replace('/', '-of-')}": command}
