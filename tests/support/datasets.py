"""A small TFDS data set, built by TFDS itself with its cloud look-ups off."""

import tensorflow_datasets as tfds

tfds.core.utils.gcs_utils._is_gcs_disabled = True
tfds.core.visibility.set_availables([tfds.core.visibility.DatasetType.TFDS_PUBLIC])


def build_tfds(folder, texts, file_format):
    with tfds.core.registered.skip_registration():

        class Notes(tfds.core.GeneratorBasedBuilder):
            VERSION = tfds.core.Version("1.0.0")
            BUILDER_CONFIGS = (tfds.core.BuilderConfig(name="20260101.en"),)

            def _info(self):
                features = tfds.features.FeaturesDict({"title": tfds.features.Text(), "text": tfds.features.Text()})
                return tfds.core.DatasetInfo(builder=self, features=features)

            def _split_generators(self, _):
                return {"train": self._generate_examples(texts), "validation": self._generate_examples(texts[:1])}

            def _generate_examples(self, texts):
                return ((index, {"title": "A title", "text": text}) for index, text in enumerate(texts))

    builder = Notes(data_dir=folder, file_format=file_format)
    builder.download_and_prepare(download_config=tfds.download.DownloadConfig(try_download_gcs=False))
    return builder


def build_translations(folder, records):
    with tfds.core.registered.skip_registration():

        class Translations(tfds.core.GeneratorBasedBuilder):
            VERSION = tfds.core.Version("1.0.0")

            def _info(self):
                return tfds.core.DatasetInfo(builder=self, features=tfds.features.Translation(list(records[0])))

            def _split_generators(self, _):
                return {"train": self._generate_examples()}

            def _generate_examples(self):
                return enumerate(records)

    builder = Translations(data_dir=folder, file_format="array_record")
    builder.download_and_prepare(download_config=tfds.download.DownloadConfig(try_download_gcs=False))
    return builder
