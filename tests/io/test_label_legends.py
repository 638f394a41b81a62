"""Label names and colours, from the tables of other programs and back."""

import json

import pytest

from fusion_engine.core.label_legend import LabelLegend, get_default_color
from fusion_engine.io.label_legends import read_legend, write_color_table
from fusion_engine.runtime.errors import InputError

NAMES = {1: "Left ventricle", 44: "3rd Ventricle"}
COLORS = {1: (255, 0, 0), 44: (0, 128, 255)}
NAME_TABLES = {
    "plain.csv": "label,name\n1,Left ventricle\n44,3rd Ventricle\n",
    "excel.csv": "\ufeffOur labels;\r\n;\r\nName;Label Value\r\nLeft ventricle;1,0\r\n;\r\n3rd Ventricle;44\r\n",
    "index.csv": "index,label\n0,background\n1,Left ventricle\n44,3rd Ventricle\n",
    "pandas.csv": "index,label,name\n0,1,Left ventricle\n1,44,3rd Ventricle\n",
    "headerless.csv": 'Our labels\n1,"Left ventricle"\n44,3rd Ventricle\n',
    "spaces.txt": "1 Left\u00a0\x1bventricle\n44: 3rd Ventricle\n",
    "decathlon.json": json.dumps({"labels": {"0": "background", "1": "Left ventricle", "44": "3rd Ventricle"}}),
    "nnunet.json": json.dumps(
        {"labels": {"background": 0, "all": [1, 44], "Left ventricle": 1, "3rd Ventricle": [44]}}
    ),
}
COLOR_TABLES = {
    "dseg.tsv": "index\tname\tabbreviation\tcolor\n1\tLeft ventricle\tn/a\t#ff0000\n44\t3rd Ventricle\tV3\t#0080FF\n",
    "slicer.csv": '"LabelValue","Name","Color_R","Color_G","Color_B","Color_A"\n'
    '1,"Left ventricle",255,0,0,255\n44,"3rd Ventricle",0,128,255,255\n',
    "fractions.csv": "id;name;red;green;blue\n1;Left ventricle;1,0;0;0\n44;3rd Ventricle;0;0,502;1\n",
    "cells.csv": 'label,name,colour\n1,Left ventricle,red\n44,3rd Ventricle,"(0, 128, 255)"\n',
    "snap.txt": "####\n# ITK-SnAP Label Description File\n#    IDX:   Zero-based index\n####\n"
    '    0     0    0    0        0  0  0    "Clear Label"\n'
    '    1   255    0    0        1  1  1    "Left ventricle"\n'
    '   44     0  128  255     0.50  1  0    "3rd Ventricle"\n',
    "slicer.ctbl": "0 Background 0 0 0 0\n1 Left_ventricle 255 0 0 255\n44 3rd_Ventricle 0 128 255 255\n",
    "slicer.txt": "# Color table file x\n# 2 values\n1 Left_ventricle 255 0 0 255\n44 3rd_Ventricle 0 128 255 255\n",
}


def read_table_text(directory, name, text):
    (directory / name).write_text(text, encoding="utf-8", newline="")
    return read_legend(directory / name)


@pytest.mark.parametrize("name", NAME_TABLES | COLOR_TABLES)
def test_read_legend_parses_each_table_format(tmp_path, name):
    legend = read_table_text(tmp_path, name, (NAME_TABLES | COLOR_TABLES)[name])
    assert legend == LabelLegend(NAMES, COLORS if name in COLOR_TABLES else {})


def test_freesurfer_names_keep_underscores(tmp_path):
    text = "#$Id: LUT\n\n#No.\tLabel Name:\tR\tG\tB\tA\n\n0   Unknown  0 0 0 0\n11101\tctx_lh_G_front  23 220  60   0\n"
    assert read_table_text(tmp_path, "LUT.txt", text) == LabelLegend({11101: "ctx_lh_G_front"}, {11101: (23, 220, 60)})


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.csv", "label,name\n1,Liver\n1,Spleen\n", "line 3: label 1 is named both 'Liver' and 'Spleen'"),
        ("a.csv", "label,name\n1,Liver\n1.5,Spleen\n", "line 3: the label value '1.5'"),
        ("a.csv", "label,name,color\n1,Liver,300 0 0\n", "line 2: the colour '300 0 0' is invalid"),
        ("a.csv", "image,name\na.nii,Liver\n", "needs a column named label"),
        ("a.csv", "label,name\n", "names no labels"),
        ("a.ctbl", "1 Liver 1 2 3 255\n2 Spleen 1 2\n", "line 2: expected a label"),
        ("a.json", "{", "is not valid JSON"),
    ],
)
def test_read_legend_rejects_invalid_table(tmp_path, name, text, message):
    with pytest.raises(InputError, match=message):
        read_table_text(tmp_path, name, text)


@pytest.mark.parametrize("extension", [".txt", ".ctbl", ".csv"])
def test_color_table_round_trips(tmp_path, extension):
    legend = LabelLegend(NAMES | {2: "=Rückenmark, 1 2 3 4"}, COLORS)
    write_color_table(path := tmp_path / f"colors{extension}", legend, values=[0, 1, 7])
    default_colors = {value: get_default_color(value) for value in (2, 7)}
    assert read_legend(path) == LabelLegend(legend.names, COLORS | default_colors)


def test_itk_snap_table_has_one_quoted_name_per_line(tmp_path):
    write_color_table(tmp_path / "colors.txt", LabelLegend({1: 'a "b"\nc'}, COLORS).select([1]))
    assert (tmp_path / "colors.txt").read_text().splitlines()[-1] == '1 255 0 0 1 1 1 "a \uff02b\uff02 c"'
    assert read_legend(tmp_path / "colors.txt").names == {1: 'a "b" c'}


def test_legend_has_defaults_and_round_trips_through_json():
    legend = LabelLegend(NAMES, COLORS).merge(LabelLegend({1: "LV"}))
    assert LabelLegend.from_dict(json.loads(json.dumps(legend.to_dict()))) == legend
    assert [legend.get_name(value) for value in (1, 2, 44)] == ["LV", "label 2", "3rd Ventricle"]
    assert [legend.get_hex_color(value) for value in (44, 1_010_020_030)] == ["#0080ff", "#0a141e"]
    assert len({legend.get_color(value) for value in range(1, 141)}) == 140
