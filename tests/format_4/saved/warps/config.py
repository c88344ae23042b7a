import dataclasses

from bda_jax import nets
from launch import configs


@dataclasses.dataclass(frozen=True, kw_only=True)
class NarrowConfig(configs.GmcemConfig):
    def make_network(self, task, num_outputs):
        return nets.FastCNN(num_outputs, width=1)

    def make_authenticator(self, task):
        return nets.as_authenticator(nets.SmallAuthenticator(task.num_classes, width=1))


def get_config():
    return NarrowConfig(**dataclasses.asdict(configs.named("small_gmcem_warp", classifier="fast")))
